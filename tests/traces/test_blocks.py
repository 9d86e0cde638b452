import random

import pytest

from tierkv.traces.blocks import Reuse, replay, to_blocks


def reuse(prompts, block_tokens):
    return replay([to_blocks(tokens, "", block_tokens) for tokens in prompts], block_tokens)


@pytest.mark.parametrize(
    ("prompts", "reused"),
    [
        (["abcde", "abcdx"], 4),
        (["abcde", "abcxe"], 2),
        (["abcd", "abcd"], 2),
        (["abcd", "abcde"], 4),
        (["abcde", "abcd"], 2),
        (["abcde", "xbcde"], 0),
        (["ababa"], 0),
        (["abc", "", "abc"], 2),
    ],
)
def test_a_prompt_reuses_whole_blocks_of_a_prefix_and_computes_one_token(prompts, reused):
    assert reuse(prompts, 2) == Reuse(sum(map(len, prompts)), reused)


def test_replay_agrees_with_comparing_all_pairs():
    rng = random.Random(0)
    prompts = [rng.choices([1, 2], k=rng.randrange(1, 13)) for _ in range(200)]
    expected = sum(
        max(n for n in range(0, len(new), 3) if n == 0 or any(old[:n] == new[:n] for old in prompts[:index]))
        for index, new in enumerate(prompts)
    )
    assert reuse(prompts, 3).reused == expected
