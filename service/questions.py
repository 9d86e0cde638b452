"""The JSON of the requests. Its limits are those of docs/service.md."""

from datetime import datetime
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from tierkv.client.wire import MAX_PAGE_BATCH, layout_from_json
from tierkv.expiry import Expiry, Sliding, Until
from tierkv.keys import MAX_TOKENS
from tierkv.layout import ITEM_BYTES, Layout

Count = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
Size = Annotated[int, Field(ge=1, le=2**30)]
Name = Annotated[str, Field(max_length=255)]
TierName = Literal["gpu", "host", "disk"]
_T = TypeVar("_T")
Listed = Annotated[list[_T], Field(fail_fast=True)]  # Else a million faults would each be described.
_TOKENS_A_HASH = 256  # About as much work as one hash of media.


class Question(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class _Group(Question):
    layers: Size
    dtype: str = Field("bfloat16", json_schema_extra={"enum": list(ITEM_BYTES)})
    block_tokens: Size = 64


class AttentionGroup(_Group):
    kind: Literal["attention"]
    kv_heads: Size
    head_dim: Size
    window: Size | None = None


class LatentGroup(_Group):
    kind: Literal["latent"]
    width: Size
    window: Size | None = None


class RecurrentGroup(_Group):
    kind: Literal["recurrent"]
    width: Size


class Shape(Question):
    """A `Layout`."""

    model: Name = Field(min_length=1)
    groups: tuple[Annotated[AttentionGroup | LatentGroup | RecurrentGroup, Field(discriminator="kind")], ...] = Field(
        min_length=1, max_length=128, fail_fast=True
    )
    rank: Count = 0
    ranks: Size = 1

    def layout(self) -> Layout:
        return layout_from_json(self.model_dump())


_EXAMPLE = {"model": "my-model", "groups": [{"kind": "attention", "layers": 1, "kv_heads": 1, "head_dim": 8}]}
TokenIds = Listed[Annotated[int, Field(ge=0, lt=2**32)]]
Tokens = TokenIds | Count
_TOKENS = "The ids. In a binary body, their count: they then follow the JSON, four bytes each and little-endian."


class Scoped(Question):
    """All of a tenant or a model, or else the prefix that `layout` and `tokens` give."""

    layout: Shape | None = Field(None, examples=[_EXAMPLE])
    tokens: Tokens | None = Field(None, description=_TOKENS)
    tenant: Name | None = None
    adapter: Name = ""
    media: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,8}$")], Annotated[str, Field(pattern="^([0-9a-fA-F]{2})*$")]
    ] = Field(default_factory=dict, description="A hash in hex for each position at which an image or sound starts.")

    @property
    def count(self) -> int:
        return self.tokens if isinstance(self.tokens, int) else len(self.tokens or ())

    @property
    def hashed(self) -> int:
        """The work of making the prefix's keys, in tokens. Each group hashes all of it."""
        return len(self.layout.groups if self.layout else ()) * (self.count + _TOKENS_A_HASH * len(self.media))

    def hashes(self) -> dict[int, bytes]:
        return {int(position): bytes.fromhex(value) for position, value in self.media.items()}


class Selection(Scoped):
    model: Name | None = None
    everything: bool = False
    cache_salt: str | None = Field(None, description="In place of tenant: the salt that vLLM's requests had.")

    @property
    def is_prefix(self) -> bool:
        """Also if it is only part of one, which must not be taken for all of a tenant."""
        return bool(self.layout or self.tokens is not None or self.adapter or self.media)


class Prefix(Scoped):
    layout: Shape = Field(examples=[_EXAMPLE])
    tokens: Tokens = Field(description=_TOKENS, examples=[[1, 2, 3]])


class Lookup(Prefix):
    probe: bool = Field(False, description="For a check before a store: it is in no metrics, and asks no shared tier.")


class Prefetch(Prefix):
    wait: bool = False


class Demote(Prefix):
    to: TierName | None = None


class Load(Prefix):
    limit: Count | None = Field(None, description="The longest hit that is wanted.")
    have: Count = Field(0, description="Blocks that end by this token are not sent.")


class Store(Prefix):
    blocks: Listed[Listed[tuple[Count, Count]]] | None = Field(
        None, description="For each group, the numbers of the blocks sent, as runs of [first, stop]. By default, all."
    )
    priority: Literal["normal", "low"] = "normal"
    prompt_tokens: Count | None = None
    ending: Name | None = Field(None, description="Any name for how the answer ended.")
    admission: Literal["all", "learned"] | None = Field(None, description="In place of the service's setting.")
    timeout: Annotated[float, Field(ge=0)] | None = Field(None, description="Seconds to wait for room, 120 at most.")


class SlidingFor(Question):
    sliding: float = Field(gt=0, description="Seconds after the last hit.")


class EndingAt(Question):
    until: datetime


class Extension(Question):
    expiry: SlidingFor | EndingAt | None = None

    def strategy(self) -> Expiry | None:
        given = self.expiry
        return Sliding(given.sliding) if isinstance(given, SlidingFor) else Until(given.until) if given else None


class NewPin(Prefix, Extension):
    tier: TierName | None = None
    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")] | None = None


class Resize(Question):
    disk: Annotated[int, Field(ge=1)] | str = Field(description='The new size of the disk tier, such as "2TB".')


class Pages(Question):
    layout: Shape = Field(examples=[_EXAMPLE])
    group: Count = 0
    names: Listed[Name] = Field(max_length=MAX_PAGE_BATCH)


class NewPages(Pages):
    after: Name | None = None
    linked: bool = True
