import random

import pytest

from tests.lint.logs import chat, prose
from tierkv.lint.fields import Span, find_fields, move_last, value_of
from tierkv.traces.prompt import parse_prompt

RULES = prose("rule", 60)


def values(records):
    prompts = [parse_prompt(record, "") for record in records]
    return [[value_of(prompts[i], span) for i, span in field.spans.items()] for field in find_fields(prompts)]


@pytest.mark.parametrize(
    "filled",
    [
        ["2025-03-04T10:22:31Z", "2025-03-04T10:22:32Z", "2025-03-04T10:22:33Z"],
        ["3 March 2025 10:22", "4 March 2025 11:30", "5 March 2025 12:41"],
        ["Ana", "Bo Li", "Bo Maria de la Cruz"],
        ["", "one note", ""],
        ["张伟", "王芳", "李娜娜"],
        [prose(1, 300), prose(2, 5), prose(3, 80)],
    ],
)
def test_a_field_is_the_whole_value_whatever_its_length(filled):
    assert values(f"Given:{value and ' '}{value}\n{RULES}" for value in filled) == [filled]


def test_labels_part_fields_that_stand_close_together():
    rows = [("Ana", "9:01", "pro"), ("Bo Li", "9:02", "pro"), ("Cy", "9:03", "free")]
    found = values(f"User: {name}\nTime: {time}\nPlan: {plan}\n{RULES}" for name, time, plan in rows)
    assert found == [list(column) for column in zip(*rows, strict=True)]


def test_a_field_ends_with_its_message():
    assert values(chat(f"For {name}", f"{word} {RULES}") for name, word in [("Ana", "hi"), ("Bo", "hey")]) == [
        ["Ana", "Bo"],
        ["hi", "hey"],
    ]


def test_values_move_to_the_end_of_the_last_message_in_their_order():
    prompt = parse_prompt(chat("Hi Ana at 9:01.", "Why?"), "")
    moved = move_last(prompt, [Span(0, 9, 14), Span(0, 2, 6)])
    assert [part.text for part in moved.parts] == ["Hi at.", "Why?\nAna\n9:01"]


def test_spans_lie_inside_their_part_and_never_overlap_in_scrambled_chats():
    rng = random.Random(0)
    pieces = ["", " ", "\n", "a", "b:", "é", "字", prose("p", 14), prose("q", 40)]
    checked = 0
    for _ in range(60):
        texts = [["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(rng.randint(1, 3))] for _ in range(9)]
        prompts = [parse_prompt(chat(*messages), "") for messages in texts]
        fields = find_fields(prompts)
        for index, prompt in enumerate(prompts):
            reached = (0, 0)
            for part, start, end in sorted(field.spans[index] for field in fields if index in field.spans):
                assert reached <= (part, start) <= (part, end) <= (part, len(prompt.parts[part].text))
                reached = (part, end)
                checked += 1
    assert checked > 100
