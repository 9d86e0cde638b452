"""The settings of the chat gateway."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from tierkv.errors import ConfigError
from tierkv.settings import Checked, described

_RULES = {"deepseek": (64, 64), "openai": (1024, 128)}


@dataclass(frozen=True)
class GatewaySettings(Checked):
    """docs/gateway.md says what each one does. There is a gateway if `model` or `upstream` is given."""

    model: str | None = described(None, "the chat model to run: its name on the Hugging Face Hub, or its folder")
    upstream: tuple[str, ...] = described((), "the URL of a vLLM server to front, in place of running the model here")
    upstream_key: str | None = described(None, "the API key of the vLLM servers", secret=True)
    cache_rule: str = described("deepseek", "the minimum and step of a hit: deepseek (64, 64) or openai (1024, 128)")
    cache_min_tokens: int = described(0, "the shortest hit, in place of the rule's")
    cache_step_tokens: int = described(0, "the step of a hit, in place of the rule's")
    prices: str | None = described(None, "a TOML file of providers' prices for /v1/usage, as `tierkv plan` takes")
    response_cache: str = described("off", "reuse whole answers: off, exact, or semantic to match by meaning too")
    response_embedder: str | None = described(None, "the encoder for matches by meaning (default: all-MiniLM-L6-v2)")
    response_threshold: float | None = described(None, "the least cosine for a match by meaning (default: 0.92)")
    response_eviction: str | None = described(None, "which answer leaves first: lru (the default) or fifo")
    response_ttl: float | None = described(None, "the seconds that an answer is kept (default: a day)")
    response_max_entries: int | None = described(None, "the most answers to keep (default: 10,000)")

    def __post_init__(self) -> None:
        self._require("model", self.model is None or (isinstance(self.model, str) and self.model), "a name or a folder")
        self._require("upstream", isinstance(self.upstream, tuple), "a tuple of URLs")
        for url in self.upstream:
            if not _is_url(url):
                raise ConfigError(f"upstream must be a URL such as http://127.0.0.1:8001, not {url!r}.")
        key = self.upstream_key
        if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]*", key)):
            raise ConfigError("upstream_key must be ASCII text with no space or line end.")  # The value is a secret.
        self._require("cache_rule", self.cache_rule in tuple(_RULES), "'deepseek' or 'openai'")
        for name in ("cache_min_tokens", "cache_step_tokens"):
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= 0, "a count of tokens, or 0 for the rule's")
        self._require("prices", self.prices is None or (isinstance(self.prices, str) and self.prices), "a file")
        mode = self.response_cache
        self._require("response_cache", mode in ("off", "exact", "semantic"), "'off', 'exact' or 'semantic'")
        for name in ("response_embedder", "response_threshold"):
            if getattr(self, name) is not None and mode != "semantic":
                raise ConfigError(f"{name} has no effect unless response_cache is 'semantic'.")
        for name in ("response_eviction", "response_ttl", "response_max_entries"):
            if getattr(self, name) is not None and mode == "off":
                raise ConfigError(f"{name} has no effect unless response_cache is 'exact' or 'semantic'.")

    @property
    def min_tokens(self) -> int:
        return self.cache_min_tokens or _RULES[self.cache_rule][0]

    @property
    def step_tokens(self) -> int:
        return self.cache_step_tokens or _RULES[self.cache_rule][1]


def _is_url(url: object) -> bool:
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_plain = not re.search(r"[\x00-\x20\x7f?#]", str(url))  # `urlsplit` passes over line ends and spaces.
        return is_plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
