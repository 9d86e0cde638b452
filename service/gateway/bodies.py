"""What the two APIs have in common."""

import codecs
import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from tierkv.service.gateway.chat import Place, RefusedError, Reply, ToolUse

ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=0, lt=2**31)]


class Object(BaseModel):
    """Passes over unknown fields, since clients send an answer's messages back with all that those hold."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Closed(Object):
    model_config = ConfigDict(extra="forbid")


class Extension(Closed):
    explain: bool = False


def text_or_blocks(blocks: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | blocks,
    )


_Body = TypeVar("_Body", bound=Object)


def load(body: bytes, allow_inf_nan: bool = False) -> dict[str, Any]:
    try:
        data = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=allow_inf_nan)
    except ValueError as error:
        raise RefusedError(f"The body is not JSON in UTF-8: {error}.") from None
    if not isinstance(data, dict):
        raise RefusedError("The body must be a JSON object.")
    return data


def validate(kind: type[_Body], data: dict[str, Any], within: Place = ()) -> _Body:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        # A step such as "literal['auto']" names a member of a union, and not a field.
        place = (*within, *(step for step in first["loc"] if "[" not in str(step)))
        if first["type"] == "extra_forbidden":
            raise RefusedError("This field is unknown or not supported.", place) from None
        message = "Input should be an object" if first["type"] == "model_type" else first["msg"][:300]
        shown = f", not {first['input']!r:.80}" if isinstance(first["input"], str | int | float) else ""
        raise RefusedError(f"{message}{shown}.", place) from None


def check_model(name: str, known: Collection[str]) -> None:
    if name not in known:
        message = f"There is no model {name!r:.200} here. This server has {', '.join(map(repr, known))}."
        raise RefusedError(message, ("model",), 404, "model_not_found")


def tool_use(schemas: Mapping[str, dict[str, Any]], mode: str, name: str | None, parallel: bool) -> ToolUse:
    """`schemas` has the parameters of each tool that may be called."""
    required = mode not in ("auto", "none")
    if required and not schemas:
        raise RefusedError("A call cannot be required when there are no tools.", ("tool_choice",))
    if name is not None and name not in schemas:
        raise RefusedError(f"There is no tool {name!r}.", ("tool_choice",))
    texts = frozenset(
        (tool, key)
        for tool, schema in schemas.items()
        if isinstance(properties := schema.get("properties"), dict)
        for key, described in properties.items()
        if _may_be_text(described)
    )
    return ToolUse(frozenset(() if mode == "none" else schemas), required, name, parallel and name is None, texts)


def _may_be_text(schema: Any) -> bool:
    match schema:
        case {"type": str(kind)}:
            return kind == "string"
        case {"type": list(kinds)}:
            return "string" in kinds
        case {"anyOf": list(choices)} | {"oneOf": list(choices)}:
            return any(map(_may_be_text, choices))
        case {"enum": [str(), *_]}:
            return True
    return False


def check_answered(call_id: str | None, calls: set[str], place: Place) -> None:
    if call_id not in calls:
        raise RefusedError(f"No earlier message has a tool call with the id {call_id!r:.80}.", place)


def mark(reply: Reply) -> dict[str, Any]:
    """Says that an answer came from the response cache, as `tierkv.responses.wrap` does."""
    return {"tierkv_cache": reply.match} if reply.match else {}


def event(data: dict[str, Any], name: str | None = None) -> str:
    """A server-sent event."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def schema(kind: type[BaseModel]) -> dict[str, Any]:
    """For OpenAPI, where the references of a schema that stands alone would lead nowhere."""
    whole = kind.model_json_schema()
    definitions = whole.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items() if key != "discriminator"}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(whole)}}}}
