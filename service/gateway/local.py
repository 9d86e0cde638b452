"""Runs a transformers model in this process, one request at a time."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList, TopKLogitsWarper, TopPLogitsWarper

from tierkv.connector.transformers import wrap
from tierkv.connector.transformers.pretrained import load_model
from tierkv.connector.transformers.probe import check_release
from tierkv.errors import ConfigError, Error
from tierkv.expiry import Sliding
from tierkv.keys import digest
from tierkv.layout import Layout
from tierkv.results import Explanation
from tierkv.service.gateway.answer import Answer
from tierkv.service.gateway.chat import Job, Keep, RefusedError, Rule, Sampling, Usage
from tierkv.service.gateway.prompts import Prompts
from tierkv.store.kvstore import KVStore

_log = logging.getLogger("tierkv")
_GREEDY_BELOW = 1e-5
_UNSTATED_CONTEXT = 32_768  # For a model, such as a recurrent one, that has no limit.
_CONTEXT_TOKENS = 4  # How a token reads can depend on those before it.


class Local:
    def __init__(self, name: str, rule: Rule, open_store: Callable[[Layout], KVStore]) -> None:
        check_release("A gateway with no upstream")
        self.name = name
        self._model, tokenizer = load_model(name)
        self.context = getattr(self._model.config.get_text_config(), "max_position_embeddings", 0) or _UNSTATED_CONTEXT
        self.prompts = Prompts(tokenizer, self.context)
        given = self._model.generation_config.eos_token_id
        self._eos = sorted({*(given if isinstance(given, list) else [given]), tokenizer.eos_token_id} - {None})
        wrap(self._model, block_tokens=rule.step, _open_store=open_store, _min_tokens=rule.minimum)
        self._connector = self._model.tierkv
        if self._connector.store is None:
            raise ConfigError(f"{name} cannot be cached, for the reason in the warning above.")
        self._store = self._connector.store
        described = str(tokenizer.chat_template), self._model.generation_config.to_json_string()
        self.identity = digest(self._store.layout.model, *described).hex()
        self._has_disk = bool((disk := self._store.stats().tiers.get("disk")) and disk.capacity_bytes)
        self.rule = Rule(rule.minimum, self._store.layout.block_tokens)
        self._thread = ThreadPoolExecutor(1, "tierkv-chat")
        self._closing = False

    async def run(self, job: Job, answer: Answer) -> None:
        abandoned = threading.Event()
        queued = self._thread.submit(self._generate, job, answer, abandoned)
        running = asyncio.wrap_future(queued)
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            abandoned.set()
            if not queued.cancel():
                await running  # It stops at the next token, and what it computed is stored and metered.
            raise

    def _generate(self, job: Job, answer: Answer, abandoned: threading.Event) -> None:
        model, chat, length = self._model, job.chat, len(job.tokens)
        if chat.explain and chat.cached:
            answer.why = self._explain(job)
        text, cached, made = _Text(self.prompts, job.tokens), 0, 0

        def on_token(ids: torch.Tensor, scores: Any) -> torch.Tensor:
            nonlocal cached, made
            if answer.usage is None:
                cached = self._connector.last.cached_tokens if chat.cached else 0
                answer.begin(Usage.of(length, cached, job.pins))
            if job.max_tokens:
                made += 1
                if (token := int(ids[0, -1])) in self._eos:
                    answer.feed(text.rest())
                    answer.end("end")
                else:
                    answer.feed(text.add(token))
            return ids.new_tensor([bool(answer.finish) or abandoned.is_set() or self._closing], dtype=torch.bool)

        ids = torch.tensor([job.tokens], device=model.device)
        options = {
            "attention_mask": torch.ones_like(ids),
            "max_new_tokens": max(1, job.max_tokens),
            "do_sample": False,
            "num_beams": 1,
            "eos_token_id": self._eos or None,
            "logits_processor": LogitsProcessorList([_Sampler(chat.sampling, length, model.device)]),
            "stopping_criteria": StoppingCriteriaList([on_token]),
        }
        if chat.cached:
            model.generate(ids, cache_tenant=job.tenant, **options)
        else:
            type(model).generate(model, ids, **options)
        if self._closing and not answer.finish:
            raise RefusedError("The server is shutting down.", status=503)
        answer.feed(text.rest())
        granted = [pin for pin in job.pins if self._pin(job, *pin, answer)]
        answer.usage = Usage.of(length, cached, granted, made)

    def _explain(self, job: Job) -> Explanation | None:
        try:
            why: Explanation = self._connector.explain(job.tokens[:-1], tenant=job.tenant)
        except Error:
            return None
        return why

    def _pin(self, job: Job, tokens: int, keep: Keep, answer: Answer) -> bool:
        prefix, tier = job.tokens[:tokens], "disk" if keep.on_disk and self._has_disk else None
        try:
            if self._store.lookup(prefix, tenant=job.tenant).tokens == tokens:
                self._connector.warm_up([prefix], Sliding(keep.seconds), tenant=job.tenant, tier=tier)
                return True
            why = "The cache has no room for the prefix."
        except Error as error:
            why = str(error)
        _log.info("A breakpoint of tenant %r was not pinned. %s", job.tenant, why)
        answer.notes.setdefault("refused_pins", []).append({"tokens": tokens, "message": why})
        return False

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown(cancel_futures=True)
        self._connector.close()


class _Sampler:
    """Makes the sampled token the likeliest. transformers' own sampling has no seed but that of the whole process."""

    def __init__(self, sampling: Sampling, prompt_tokens: int, device: torch.device) -> None:
        self._sampling, self._start = sampling, prompt_tokens
        self._random = torch.Generator(device)
        self._random.manual_seed(secrets.randbits(63) if sampling.seed is None else sampling.seed)
        self._filters: list[Any] = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
        self._filters += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if sampling.logit_bias:
            scores[0, list(sampling.logit_bias)] += scores.new_tensor(list(sampling.logit_bias.values()))
        if sampling.frequency_penalty or sampling.presence_penalty:
            seen, counts = ids[0, self._start :].unique(return_counts=True)
            scores[0, seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if sampling.temperature < _GREEDY_BELOW:
            return scores
        scores = scores / sampling.temperature
        for keep_likely in self._filters:
            scores = keep_likely(ids, scores)
        chosen = torch.multinomial(scores.softmax(-1), 1, generator=self._random)
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)


class _Text:
    """Decodes token by token. A character whose bytes span tokens waits until it is whole."""

    def __init__(self, prompts: Prompts, prompt: list[int]) -> None:
        self._decode, self._read, self._unread = prompts.decode, prompt[-_CONTEXT_TOKENS:], list[int]()

    def add(self, token: int) -> str:
        self._unread.append(token)
        waits = self._decode(self._read + self._unread).endswith("\ufffd") and len(self._unread) < 8
        return "" if waits else self.rest()

    def rest(self) -> str:
        tokens = self._read + self._unread
        text = self._decode(tokens)[len(self._decode(self._read)) :]
        self._read, self._unread = tokens[-_CONTEXT_TOKENS:], []
        return text
