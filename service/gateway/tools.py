"""Tools, calls and results as parts of a chat. Their text is in Hermes's form, for a template that knows no tools."""

import json
from typing import Any

from tierkv.service.gateway.chat import Keep, Part

OPEN, CLOSE, RESULT = "<tool_call>", "</tool_call>", "<tool_response>"
BEFORE_TOOLS = "You can call these tools:\n<tools>"
AFTER_TOOLS = f"""</tools>
To call one, write its name and arguments as JSON, in this form:
{OPEN}
{{"name": <the tool's name>, "arguments": <an object>}}
{CLOSE}
"""


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def tool(name: str, description: str, parameters: dict[str, Any], keeps: tuple[Keep, ...] = ()) -> Part:
    given = {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
    return Part(dump(given), keeps, given)


def call(call_id: str, name: str, arguments: str, keeps: tuple[Keep, ...] = ()) -> Part:
    text = f'{OPEN}\n{{"name": {dump(name)}, "arguments": {arguments}}}\n{CLOSE}'
    return Part(text, keeps, {"call": call_id, "name": name, "arguments": arguments})


def result(call_id: str, text: str, keeps: tuple[Keep, ...]) -> Part:
    return Part(f"{RESULT}\n{text}\n</tool_response>", keeps, {"result": call_id, "text": text})
