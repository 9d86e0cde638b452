"""Decides which fields cost reuse, by replaying the log with and without them moved last."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from tierkv.lint.fields import Field, Site, Span, find_fields, move_last, value_of
from tierkv.lint.kinds import kind_of
from tierkv.traces.blocks import Blocks, Reuse, replay, to_blocks
from tierkv.traces.prompt import BILLING_LINE, Prompt
from tierkv.traces.tokens import Tokenize

BILLING = "billing line"

# Each field costs two replays, in which the prompts that have it are tokenized again.
MAX_FIELDS = 200
MAX_FIELDS_PER_PROMPT = 24

# A field is reported if it costs both these shares of tokens: of its own prompts, and of the log.
_MIN_COST_OF_PROMPTS = 0.01
_MIN_COST_OF_LOG = 0.001


@dataclass(frozen=True, slots=True)
class Finding:
    """`origin` names the first prompt with the field. `if_last` is the whole log with this field alone moved."""

    site: Site
    kind: str
    samples: tuple[str, ...]
    prompts: int
    origin: str
    if_last: Reuse


@dataclass(frozen=True, slots=True)
class Report:
    """`untried` counts the varying places that were left out to bound the work."""

    prompts: int
    now: Reuse
    if_all_last: Reuse
    findings: tuple[Finding, ...]
    untried: int


class _Log:
    def __init__(self, prompts: Sequence[Prompt], tokenize: Tokenize, block_tokens: int) -> None:
        self._prompts, self._tokenize, self._block_tokens = prompts, tokenize, block_tokens
        self.original = [self._blocks(prompt) for prompt in prompts]

    def _blocks(self, prompt: Prompt) -> Blocks:
        return to_blocks(self._tokenize(prompt), prompt.scope, self._block_tokens)

    def rewrite(self, log: list[Blocks], moves: dict[int, set[Span]]) -> list[Blocks]:
        """A copy of `log` in which each prompt of `moves` has exactly those spans moved last."""
        log = log.copy()
        for index, spans in moves.items():
            log[index] = self._blocks(move_last(self._prompts[index], spans)) if spans else self.original[index]
        return log

    def replay(self, log: list[Blocks]) -> Reuse:
        return replay(log, self._block_tokens)


def lint(prompts: Sequence[Prompt], tokenize: Tokenize, block_tokens: int) -> Report:
    log = _Log(prompts, tokenize, block_tokens)
    now = log.replay(log.original)
    fields = [field for field in find_fields(prompts) if _tokens_with(field, log) >= _MIN_COST_OF_LOG * now.tokens]
    candidates = _commonest(fields, log)
    costly, if_all_last = _costly(candidates, log, now)
    findings = []
    for field in sorted(costly, key=lambda field: next(iter(field.spans.items()))):
        alone = if_all_last
        if len(costly) > 1:
            alone = log.replay(log.rewrite(log.original, {index: {span} for index, span in field.spans.items()}))
        findings.append(_describe(field, prompts, alone))
    return Report(len(prompts), now, if_all_last, tuple(findings), len(fields) - len(candidates))


def _tokens_with(field: Field, log: _Log) -> int:
    return sum(log.original[index].tokens for index in field.spans)


def _commonest(fields: list[Field], log: _Log) -> list[Field]:
    chosen: list[Field] = []
    held: Counter[int] = Counter()
    for field in sorted(fields, key=lambda field: -_tokens_with(field, log)):
        if len(chosen) < MAX_FIELDS and all(held[index] < MAX_FIELDS_PER_PROMPT for index in field.spans):
            chosen.append(field)
            held.update(field.spans.keys())
    return chosen


def _costly(fields: list[Field], log: _Log, now: Reuse) -> tuple[list[Field], Reuse]:
    """Moves all fields, then puts back each one whose return costs little.

    Trying them one by one would miss a name that is followed by a time: neither gains anything alone.
    """
    moves: dict[int, set[Span]] = defaultdict(set)
    for field in fields:
        for index, span in field.spans.items():
            moves[index].add(span)
    current = log.rewrite(log.original, moves)
    best = log.replay(current)
    costly = []
    for field in reversed(fields):
        fewer = {index: moves[index] - {span} for index, span in field.spans.items()}
        trial = log.rewrite(current, fewer)
        reuse = log.replay(trial)
        least = max(_MIN_COST_OF_PROMPTS * _tokens_with(field, log), _MIN_COST_OF_LOG * now.tokens)
        if best.reused - reuse.reused >= least:
            costly.append(field)
        else:
            moves.update(fewer)
            current, best = trial, reuse
    return (costly, best) if best.share > now.share else ([], now)


def _describe(field: Field, prompts: Sequence[Prompt], if_last: Reuse) -> Finding:
    values = dict.fromkeys(value_of(prompts[index], span) for index, span in field.spans.items())
    distinct = list(islice(values, 100))
    samples = tuple(value if len(value) <= 60 else value[:57] + "..." for value in distinct[:3])
    origin = prompts[next(iter(field.spans))].origin
    is_billing = all(_in_billing_line(prompts[index], span) for index, span in field.spans.items())
    kind = BILLING if is_billing else kind_of(distinct, field.site.before)
    return Finding(field.site, kind, samples, len(field.spans), origin, if_last)


def _in_billing_line(prompt: Prompt, span: Span) -> bool:
    line = BILLING_LINE.match(prompt.parts[span.part].text)
    return bool(line and span.start < line.end())
