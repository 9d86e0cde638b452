"""Whether an answer ended well. A server that fails part way has already said 200, so only the body shows it."""

import json
from typing import Any

# The model finished, or reached the request's own limit. Any other reason, known or not, may not recur.
_GOOD = ["stop", "length", "tool_calls", "function_call", "eos", "eos_token"]
_GOOD += ["end_turn", "max_tokens", "stop_sequence", "tool_use"]


def ended_well(response: dict[str, Any]) -> bool:
    """Knows OpenAI's chat, Completions and Responses bodies and Anthropic's. Any other fails only by an `error`."""
    if response.get("error") or "error" in (response.get("type"), response.get("object")):
        return False
    match response:
        case {"choices": list(choices)}:
            return bool(choices) and all(_is_whole_choice(choice) for choice in choices if isinstance(choice, dict))
        case {"object": "response"}:
            return response.get("status") == "completed"
        case {"stop_reason": reason, "content": list(blocks)}:
            return reason in _GOOD and all(map(_is_whole_block, blocks))
    return True


def _is_whole_choice(choice: dict[str, Any]) -> bool:
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    if choice.get("error") or message.get("error") or choice.get("finish_reason", "stop") not in _GOOD:
        return False
    try:
        for call in [*(message.get("tool_calls") or ()), {"function": message.get("function_call")}]:
            if isinstance(arguments := (call.get("function") or {}).get("arguments"), str) and arguments:
                json.loads(arguments)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return False
    return True


def _is_whole_block(block: Any) -> bool:
    match block:
        case {"partial_json": _} | {"is_error": True}:
            return False
        case {"content": {"type": str(kind)}}:  # The result of a tool that the server runs itself.
            return not kind.endswith("_error")
    return True
