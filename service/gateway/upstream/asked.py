"""A client's request, and the little that the gateway changes in it."""

import itertools
import json
import re
import secrets

from tierkv.errors import InputError
from tierkv.keys import digest
from tierkv.service.callers import Caller
from tierkv.service.gateway import agents, bodies
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import Keep, RefusedError
from tierkv.service.gateway.history import Texts
from tierkv.service.gateway.upstream import breakpoints
from tierkv.service.gateway.upstream.dialects import Messages, Responses, dialect_of
from tierkv.service.gateway.upstream.servers import Template, salt_of
from tierkv.traces.prompt import TOOLS, parse_prompt

KEY_CHARACTERS = 256  # Of the prompt, for each of the router's keys.
_CHAT, _MESSAGES = "/v1/chat/completions", "/v1/messages"
_ID_DIGITS = 12
# What these ask for is in a whole answer and not in a stream, or is about this run alone.
_NOT_REPLAYED = re.compile("echo|prompt_logprobs|return_|.._transfer_params")


def response_id(tenant: str, replica: int, rest: str) -> str:
    """vLLM keeps a response on one server, for anyone who names it. So its id says whose it is, and where."""
    return f"resp_{digest('response', tenant).hex()[:_ID_DIGITS]}{replica:04x}{rest}"


def replica_of(given: object, caller: Caller, replicas: int) -> int:
    """The admin may also name a response that was not made through the gateway."""
    for replica in range(replicas):
        if isinstance(given, str) and given.startswith(response_id(caller.tenant, replica, "")):
            return replica
    if caller.admin:
        return 0
    raise RefusedError(f"There is no response {given!r:.80}.", status=404)


class Asked:
    def __init__(self, path: str, raw: bytes, caller: Caller, template: Template) -> None:
        self.path, self.caller, self.dialect = path, caller, dialect_of(path)
        self.body = body = bodies.load(raw, allow_inf_nan=True)
        self.options = options = bodies.validate(breakpoints.Options, body)
        agents.adapt(body, template.one_system)
        if isinstance(self.dialect, Messages):
            self.breakpoints, self.cached = breakpoints.of_anthropic(body, options, template), True
            self.compare_with = options.diagnostics.previous_message_id
            self.warms = body.get("max_tokens") == 0
        else:
            self.breakpoints, self.cached = breakpoints.of_openai(body, options, template)
            self.compare_with = options.prompt_cache_options.comparison_response_id
            self.warms = path == _CHAT and options.prompt_cache_options.prewarm
        self.stream = options.stream
        self.in_background = isinstance(self.dialect, Responses) and options.background
        wants_more = any(_NOT_REPLAYED.match(name) and body[name] not in (None, {}) for name in body)
        self.can_be_recalled = path in (_CHAT, _MESSAGES) and not (self.warms or wants_more)
        self._check_transfer()
        self._suit_vllm()
        self.salt = salt_of(caller.tenant, options.cache_salt if self.cached else secrets.token_hex(16))
        self.texts = _texts(body)
        text = "".join(itertools.chain(*self.texts))
        self.characters = len(text)
        pieces = (text[end - KEY_CHARACTERS : end] for end in range(KEY_CHARACTERS, len(text) + 1, KEY_CHARACTERS))
        self.keys = list(itertools.accumulate(pieces, digest, initial=digest(self.salt, str(body.get("model")))))[1:]
        self.pins = list[tuple[int | None, Keep]]()  # Each one's tokens, where None is the whole prompt.
        self.refused_pins = list[Json]()
        match self.breakpoints, body.get("prompt"):
            case [_, *_], [str() | list(), _, *_]:
                self.breakpoints, self.refused_pins = [], [{"tokens": 0, "message": "A batch is not pinned."}]

    def _check_transfer(self) -> None:
        """Another connector's parameters can name any engine's pages, and the plugin's pins need never end."""
        wishes = self.options.kv_transfer_params.get("tierkv", {})
        if not isinstance(wishes, dict) or "delete" in wishes:
            raise RefusedError("It must be an object, with no `delete`.", ("kv_transfer_params", "tierkv"))
        others = self.options.kv_transfer_params.keys() - {"tierkv"} or self.body.get("ec_transfer_params")
        if not self.caller.admin and (others or "pin" in wishes):
            message = "Only the admin may give transfer parameters, apart from tierkv's skip, priority and explain."
            raise RefusedError(message, status=403)

    def _suit_vllm(self) -> None:
        body = self.body
        body.pop("tierkv", None)
        if allowed := agents.allowed_tools(body.get("tool_choice")):
            tools = [tool for tool in agents.objects(body.get("tools")) if agents.tool_name(tool) in allowed[1]]
            body |= {"tool_choice": allowed[0], "tools": tools}
        if body.get("top_p") == 0:
            body["top_p"] = 1e-9
        for block in agents.blocks(body):
            if (
                block.get("uuid") is not None and not self.caller.admin
            ):  # vLLM's cache of media takes it for the contents' hash.
                block["uuid"] = digest(self.caller.tenant, str(block["uuid"])).hex()

    def outgoing(self, replica: int) -> Json:
        body, given = self.body | {"cache_salt": self.salt}, self.options.kv_transfer_params
        if wishes := self._wishes():
            body["kv_transfer_params"] = given | {"tierkv": given.get("tierkv", {}) | wishes}
        if self.warms:
            return body | {"max_tokens": 1, "max_completion_tokens": 1, "stream": False, "stream_options": None}
        if isinstance(self.dialect, Responses):
            # No client may choose the id of a response in the background: vLLM would replace it, and its usage.
            is_chosen = body.get("request_id") and not self.in_background
            rest = f"-{body['request_id']}" if is_chosen else secrets.token_hex(12)
            body["request_id"] = response_id(self.caller.tenant, replica, rest)
        elif self.stream and not isinstance(self.dialect, Messages):  # So that a client that leaves is metered too.
            usage = {"include_usage": True, "continuous_usage_stats": True}
            body["stream_options"] = (self.body.get("stream_options") or {}) | usage
        return body

    def _wishes(self) -> Json:
        if not self.cached:
            return {"skip": True}
        pins = [
            {"ttl": keep.seconds, "tokens": tokens, "tier": "disk" if keep.on_disk else None}
            for tokens, keep in self.pins
        ]
        wishes: Json = {"pin": pins if pins[1:] else pins[0]} if pins else {}
        return wishes | ({"explain": True} if self.options.tierkv.explain else {})


def _texts(body: Json) -> Texts:
    """The prompt in the order that a model reads it. Tokens, and what vLLM will refuse, stand as their JSON."""
    given = {name: body.get(name) for name in ("tools", "system", "instructions", "messages", "input", "prompt")}
    try:
        parts = parse_prompt(given, "").parts
    except InputError:
        return Texts([], [], [json.dumps([value for value in given.values() if value])])
    tools = [part.text for part in parts if part.role == TOOLS]
    rest = parts[len(tools) :]
    system = [part.text for part in rest[:1] if part.role in ("system", "developer")]
    return Texts(tools, system, [field for part in rest[len(system) :] for field in (part.role, part.text)])
