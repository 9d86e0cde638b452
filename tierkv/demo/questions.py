"""Asks a model about a document, in a process of its own."""

import time
from dataclasses import dataclass
from typing import Any

from tierkv.errors import ConfigError

QUESTIONS = {
    "handbook": (
        "What is this handbook about?",
        "How is the Gannet Rock weather station powered?",
        "Where is the Gannet Rock weather station?",
    ),
    "any": ("What is this document about?", "Who is this document written for?", "What is its main point?"),
}
_ANSWER_TOKENS = 32
_ROOM_FOR_QUESTION = 160
_CHARACTERS_PER_TOKEN = 32  # More than any tokenizer averages. Spares tokenizing the rest of a huge file.


@dataclass(frozen=True)
class Job:
    model: str
    document: str
    max_tokens: int
    path: str
    questions: tuple[str, ...]


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    prompt_tokens: int
    first_token_seconds: float
    reused: dict[str, int]
    disk_bytes: int


class FirstToken:
    """A streamer that times the first generated token, from its own making."""

    def __init__(self) -> None:
        self._times = [time.perf_counter()]

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def seconds(self) -> float:
        return self._times[2] - self._times[0]  # The first `put` is the prompt.


def ask(job: Job) -> list[Answer]:
    from tierkv.connector.transformers import wrap
    from tierkv.connector.transformers.pretrained import load_model

    model, tokenizer = load_model(job.model)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**30
    limit = max(1, min(job.max_tokens, context - _ROOM_FOR_QUESTION))
    text = job.document[: limit * _CHARACTERS_PER_TOKEN]
    document = tokenizer.decode(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:limit])
    wrap(model, job.path)
    try:
        if model.tierkv.store is None:
            raise ConfigError(f"{job.model} cannot be cached, for the reason in the warning above.")
        return [_answer(model, tokenizer, document, question) for question in job.questions]
    finally:
        model.tierkv.close()


def encode(tokenizer: Any, document: str, question: str) -> Any:
    """The document comes first, so that every question shares it as a prefix."""
    text = f"{document}\n\nQuestion: {question}"
    if not tokenizer.chat_template:
        return tokenizer(f"{text}\nAnswer:", return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)


def _answer(model: Any, tokenizer: Any, document: str, question: str) -> Answer:
    inputs = encode(tokenizer, document, question).to(model.device)
    length, timer = inputs["input_ids"].shape[1], FirstToken()
    output = model.generate(**inputs, max_new_tokens=_ANSWER_TOKENS, do_sample=False, streamer=timer)
    if (usage := model.tierkv.last).uncached:
        raise ConfigError(f"The question ran uncached, because {usage.uncached}.")
    model.tierkv.store.flush()
    text = tokenizer.decode(output[0, length:], skip_special_tokens=True).strip()
    return Answer(question, text, length, timer.seconds, usage.hits[0].by_tier, model.tierkv.store.stats().file_bytes)
