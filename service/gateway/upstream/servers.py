"""The vLLM servers: what they say of their model, and the calls to them that carry no client's request."""

import itertools
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx2

from tierkv.errors import ConfigError, ServiceError
from tierkv.keys import SALT_JOINT, digest
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.settings import GatewaySettings
from tierkv.traces.prompt import common_length

CONNECT_SECONDS = 3
NONSENSE = (ValueError, LookupError, TypeError, AttributeError)  # What an answer that is not vLLM's raises.

_log = logging.getLogger("tierkv")
_PROBE_SECONDS, _DELETE_SECONDS = 30, 600
_DELETIONS_AT_ONCE = 16


def salt_of(tenant: str, within: str | None = None) -> str:
    """A client's own salt can only divide its tenant's blocks further."""
    return digest("gateway", tenant).hex() + ("" if within is None else SALT_JOINT + digest(within).hex())


class Template(NamedTuple):
    """What the servers' chat template does. The tails are the tokens that follow a text in a prompt that ends with it:
    after a user's, and after another's that is followed by a user's single word."""

    one_system: bool = False
    user_tail: int = 0
    other_tail: int = 0


class Servers:
    """Its methods block."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.urls = [url.rstrip("/").removesuffix("/v1") for url in settings.upstream]
        self.headers = {"authorization": f"Bearer {settings.upstream_key}"} if settings.upstream_key else {}
        for url in self.urls:
            try:
                httpx2.URL(url)
            except httpx2.InvalidURL as error:
                raise ConfigError(f"upstream must be a URL such as http://127.0.0.1:8001. {error}") from None
        self._client = httpx2.Client(
            headers=self.headers, limits=httpx2.Limits(max_keepalive_connections=0), trust_env=False
        )
        answering = self._find_models()
        self.cards = min(answering.values(), key=lambda cards: cards[0]["max_model_len"])
        self.template = self._probe(next(iter(answering)))

    def shown(self, replica: int) -> str:
        return str(httpx2.URL(self.urls[replica]).copy_with(userinfo=b""))

    def _post(self, replica: int, route: str, body: Json, seconds: float, **headers: str) -> httpx2.Response:
        timeout = httpx2.Timeout(seconds, connect=CONNECT_SECONDS)
        body = body | {"model": self.cards[0]["id"]}
        return self._client.post(self.urls[replica] + route, json=body, headers=headers, timeout=timeout)

    def _find_models(self) -> dict[int, list[Json]]:
        """Servers that are down now are taken to have the same model."""
        found, failures = {}, []
        for replica, url in enumerate(self.urls):
            try:
                response = self._client.get(f"{url}/v1/models", timeout=CONNECT_SECONDS)
                cards = response.json()["data"] if response.is_success else [{}]
                if not isinstance(cards[0].get("id"), str) or not isinstance(cards[0].get("max_model_len"), int):
                    raise ValueError("it wants upstream_key" if response.status_code == 401 else "it is not vLLM")
                found[replica] = cards
            except (httpx2.HTTPError, *NONSENSE) as error:
                failures.append(f"{self.shown(replica)}: {str(error) or type(error).__name__}")
        if not found:
            raise ConfigError(f"No upstream server says which model it has. Start one first. {'; '.join(failures)}")
        if len({cards[0]["id"] for cards in found.values()}) > 1:
            listed = ", ".join(f"{self.shown(replica)} has {cards[0]['id']!r}" for replica, cards in found.items())
            raise ConfigError(f"The upstream servers must have the same model, but {listed}.")
        for failure in failures:
            _log.warning("An upstream server is down: %s", failure)
        return found

    def _probe(self, replica: int) -> Template:
        def tokens(*texts: str) -> Any:
            turns = zip(("system", "user", "assistant", "system", "user"), texts, strict=False)
            messages = [{"role": role, "content": text} for role, text in turns]
            return self._post(replica, "/tokenize", {"messages": messages}, _PROBE_SECONDS).json().get("tokens")

        try:
            plain = tokens("a", "a")
            tails = [common_length(plain[::-1], tokens(*texts)[::-1]) for texts in ("ab", "ba")]
            return Template(tokens(*"aaaaa") == tokens(*"aaaba"), *tails)  # Both are refused, or both lose the text.
        except (httpx2.HTTPError, *NONSENSE):
            _log.warning("%s cannot tokenize a chat, so later system messages go as they are.", self.shown(replica))
            return Template()

    def delete(self, tenants: Iterable[str]) -> int:
        """From every engine's cache. A server that fails does not keep the others from it."""
        failures = dict[int, str]()

        def delete(tenant: str, replica: int) -> int:
            try:
                return 0 if replica in failures else self._delete(tenant, replica)
            except (httpx2.HTTPError, *NONSENSE) as error:
                failures[replica] = f"{self.shown(replica)}: {str(error) or type(error).__name__}"
                return 0

        with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as threads:
            count = sum(threads.map(lambda pair: delete(*pair), itertools.product(tenants, range(len(self.urls)))))
        if failures:
            raise ServiceError(f"The deletion did not reach every engine. {'; '.join(failures.values())}")
        return count

    def _delete(self, tenant: str, replica: int) -> int:
        """Asks each data-parallel rank in turn, until vLLM says that it has no more."""
        body: Json = {"prompt": [1], "max_tokens": 1, "temperature": 0, "cache_salt": salt_of(tenant, "")}
        body["kv_transfer_params"] = {"tierkv": {"delete": True}}
        counts = dict[int, int]()
        while True:
            rank = {"x-data-parallel-rank": str(len(counts))}
            response = self._post(replica, "/v1/completions", body, _DELETE_SECONDS, **rank)
            if counts and response.status_code == 400:
                return sum(counts.values())
            if not response.is_success:
                raise ValueError(f"It answered {response.status_code}.")
            said = (response.json().get("kv_transfer_params") or {}).get("tierkv") or {}
            if "deleted_blocks" not in said:
                raise ValueError(said.get("error") or "It does not run tierkv's plugin.")
            if said["replica"] in counts:
                return sum(counts.values())
            counts[said["replica"]] = said["deleted_blocks"]

    def close(self) -> None:
        self._client.close()
