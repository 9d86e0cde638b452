"""What a response says of why its prompt missed."""

from typing import Any

from tierkv.results import Explanation
from tierkv.service.gateway.chat import Rule

RECALLED = {"reason": "response_cache", "token": 0, "message": "The whole answer was reused.", "text": ""}


def explanation(
    why: Explanation | None, rule: Rule, prompt_tokens: int, text: str, held_elsewhere: bool = False
) -> dict[str, Any]:
    """`text` is the prompt from where the match stopped."""
    if why is None:
        return {"reason": "uncached", "token": 0, "message": "The request ran without the cache.", "text": ""}
    reason, message = str(why.reason), str(Explanation(why.reason, why.token, why.when))
    if held_elsewhere:
        reason, message = "other_replica", "The replica that holds more of the prompt was overloaded or down."
    elif not rule.round(prompt_tokens - 1):
        reason, message = "below_minimum", f"The prompt is too short to be cached. A hit needs {rule.minimum} tokens."
    elif 0 < why.token < rule.minimum:
        message += f" That is less than the {rule.minimum} tokens that a hit needs."
    return {"reason": reason, "token": why.token, "message": message, "text": text}
