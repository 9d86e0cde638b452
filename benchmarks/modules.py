"""Prompt modules against a full prefill of the same tokens: time to first token, and the quality of answers."""

import random
import tempfile
from typing import Any
from xml.sax.saxutils import escape

import torch

from benchmarks.first_token import first_token
from benchmarks.measuring import interleaved, report, require
from benchmarks.real_kv import TOKENS, document
from tierkv.cli.demo import DEFAULT_MODEL
from tierkv.connector.transformers.pretrained import load_model
from tierkv.demo.questions import FirstToken
from tierkv.modules import Prompt, PromptModules

PARTS = 8
QUESTIONS = 16  # For each count of modules.
TOWNS = ("Alderby", "Brinmouth", "Corwick", "Dunvale", "Elmstead", "Farrow", "Glenmore", "Harlock")
FACTS = {
    "was founded in": ("When was {} founded?", "1204 1377 1492 1518 1663 1740 1825 1901"),
    "mainly exports": ("What does {} mainly export?", "wool copper cheese timber salt glass honey paper"),
    "has a mayor named": ("Who is the mayor of {}?", "Alice Bruno Clara David Elena Frank Grace Henry"),
}


def schema_of(name: str, texts: list[str]) -> str:
    modules = "".join(f'<module name="m{number}">{escape(text)}</module>' for number, text in enumerate(texts))
    return f'<schema name="{name}"><system>Answer from the notes.</system><user>Notes:\n{modules}</user></schema>'


def time_to_first_token(model: Any, tokenizer: Any) -> None:
    tokens, size = document(tokenizer), TOKENS // PARTS
    texts = [tokenizer.decode(tokens[start : start + size]) for start in range(0, TOKENS, size)]
    # The first module is never picked, so what is reused is no prefix of the schema.
    schema = schema_of("manual", ["This part is left out.\n", *texts])
    question = "\n\nQuestion: What does the text say about the scope of a name? Answer in a sentence."
    prompt = Prompt("manual", [f"m{number + 1}" for number in range(PARTS)], question)

    def cached(modules: PromptModules, tier: str) -> float:
        before, timer = modules.store.stats().tiers[tier].hit_tokens, FirstToken()
        answer = modules.generate(prompt, max_new_tokens=1, do_sample=False, streamer=timer)
        served = modules.store.stats().tiers[tier].hit_tokens - before
        require(served >= answer.cached_tokens >= TOKENS, f"hits in {tier}")
        return timer.seconds

    def after_restart() -> float:
        with PromptModules(model, tokenizer, folder, host="512MiB") as restarted:
            restarted.add(schema)
            return cached(restarted, "disk")

    with tempfile.TemporaryDirectory() as folder:
        with PromptModules(model, tokenizer, folder, host="512MiB") as modules:
            modules.add(schema)
            ids = modules.generate(prompt, max_new_tokens=1, do_sample=False).output[:, :-1]
        print(f"  {model.dtype} on {model.device}, {PARTS} modules, {ids.shape[1]:,} tokens in all")
        with PromptModules(model, tokenizer, host="512MiB") as modules:
            modules.add(schema)
            modules.generate(prompt, max_new_tokens=1)
            trials = {"host": lambda: cached(modules, "host"), "disk": after_restart}
            seconds = interleaved(trials | {"full prefill": lambda: first_token(model, ids)}, rounds=5, warm=False)
    report("gain over full prefill, host", seconds["full prefill"] / seconds["host"], at_least=20)
    report("gain over full prefill, disk", seconds["full prefill"] / seconds["disk"])


def quality(model: Any, tokenizer: Any) -> None:
    """Each module has three made-up facts about a town. The model ends a sentence that gives one of them."""
    rng = random.Random(0)
    values = {fact: rng.sample(words.split(), len(TOWNS)) for fact, (_, words) in FACTS.items()}
    texts = [" ".join(f"{town} {fact} {values[fact][n]}." for fact in FACTS) + "\n" for n, town in enumerate(TOWNS)]
    options = {"max_new_tokens": 5, "do_sample": False}
    with PromptModules(model, tokenizer, host="128MiB") as modules:
        modules.add(schema_of("towns", texts))
        for count in (1, 3, 6):
            right_whole = right_modules = same = 0
            for _ in range(QUESTIONS):
                picked, fact = rng.sample(range(len(TOWNS)), count), rng.choice(list(FACTS))
                town, wanted = TOWNS[picked[0]], values[fact][picked[0]]
                turns = [
                    {"role": "user", "content": FACTS[fact][0].format(town)},
                    {"role": "assistant", "content": f"{town} {fact}"},
                ]
                answer = modules.generate(Prompt("towns", [f"m{number}" for number in picked], turns), **options)
                ids = answer.output[:, : answer.prompt_tokens]
                output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
                whole = tokenizer.decode(output[0, answer.prompt_tokens :], skip_special_tokens=True)
                right_whole += wanted in whole
                right_modules += wanted in answer.text
                same += whole == answer.text
            print(
                f"  {count} of {len(TOWNS)} modules, {QUESTIONS} questions: full prefill {right_whole} right, "
                f"modules {right_modules} right, {same} answers the same",
                flush=True,
            )


def main() -> None:
    model, tokenizer = load_model(DEFAULT_MODEL)
    time_to_first_token(model, tokenizer)
    quality(model, tokenizer)
