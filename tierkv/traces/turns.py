"""aiperf gives a session's later turns as only what is new. The model reads the earlier turns and answers too."""

from collections import Counter
from collections.abc import Hashable, Sequence

from tierkv.traces.dialects import DOUBT, NEW_MESSAGES, SESSION, Fields
from tierkv.traces.records import number_in

_MAX_FILLER_TOKENS = 2**20
_ANSWER_LENGTHS = ("output_length", "max_completion_tokens", "max_tokens")


class Turns:
    """Makes each turn a whole prompt. The answers are not in the file, so filler takes their length."""

    def __init__(self) -> None:
        self._chats: dict[str | None, Fields] = {}  # Each session's last request. None is for the record at hand.
        self._blocks: dict[str, tuple[Sequence[Hashable], int]] = {}  # Its ids, and its tokens with the answer.
        self._shares_head = Counter[bool]()  # Of the later turns that were taken for whole prompts.

    def whole_text(self, fields: Fields) -> Fields:
        if (messages := fields.get(NEW_MESSAGES)) is None:
            return fields
        name = None if SESSION in fields else str(fields["session_id"])
        if (last := self._chats.get(name)) and last.get(SESSION) is fields.get(SESSION):
            fields = {key: last[key] for key in ("tools", DOUBT) if key in last} | fields
            if (length := _answer_length(last)) is None:
                fields[DOUBT] = 'follow answers that have no "output_length", and so count as empty'
            answer = {"role": "assistant", "content": " a" * (length or 0)}
            repeats_system = messages[:1] == last["messages"][:1] and len(messages) > 1
            messages = [*last["messages"], answer, *messages[repeats_system:]]
        self._chats[name] = fields = fields | {"messages": messages}
        return fields

    def whole_blocks(
        self, fields: Fields, ids: Sequence[Hashable], tokens: int, block_tokens: int
    ) -> tuple[Sequence[Hashable], int]:
        """A line is a new turn if it says so, or if it comes after a `delay` and starts unlike its session."""
        if "session_id" not in fields:
            return ids, tokens
        name, mode = str(fields["session_id"]), str(fields.get("context_mode", "")).strip().lower()
        if name in self._blocks:
            head, before = self._blocks[name]
            is_alike = bool(head) and head[:1] == ids[:1]
            if mode.startswith("deltas") or not (mode or is_alike or "delay" not in fields):
                tokens += before
                ids = [*head, *[(name,)] * (tokens // block_tokens - len(head))]
            elif head and not mode:
                self._shares_head[is_alike] += 1
        self._blocks[name] = ids, tokens + (_answer_length(fields) or 0)
        return ids, tokens

    def warnings(self) -> list[str]:
        said = (
            f"{self._shares_head[False]:,} later turns share nothing with their session's last. If each has only its "
            'new tokens, as in aiperf, give every line "context_mode": "deltas_without_responses".'
        )
        return [said] if self._shares_head[False] > self._shares_head[True] else []


def _answer_length(fields: Fields) -> int | None:
    length = next((number_in(fields[key]) for key in _ANSWER_LENGTHS if key in fields), None)
    return None if length is None else int(min(max(length, 0), _MAX_FILLER_TOKENS))
