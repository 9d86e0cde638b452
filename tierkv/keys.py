"""Block keys: a chain of hashes per group, rooted in everything that changes the KV.

The encoding is a stored format, described in docs/disk-format.md and held by golden keys in the tests.
"""

import contextlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierkv.errors import InputError
from tierkv.layout import MAX_NAME_BYTES, Group, Latent, Layout, Recurrent

if TYPE_CHECKING:
    import torch

Tokens: TypeAlias = "Sequence[int] | NDArray[Any] | torch.Tensor"
Media: TypeAlias = Mapping[int, bytes | str]

KEY_BYTES = 16
VACANT = b"\xff" * KEY_BYTES  # The parent of a record that stands for no block, and that an opening is to remove.
MAX_TOKENS = 2**24
SALT_JOINT = ":tierkv:"
ONE_TOKEN = Latent(layers=1, width=1, block_tokens=1)  # The group of blocks that come with their own keys.
_COMPILED_FROM = 2048  # Tokens. A process that sees only shorter prompts need not load numba.


@dataclass(frozen=True, slots=True)
class Kind:
    """What many blocks have in common. A `chained` block is useless without its parent's KV."""

    model: str
    tenant: str
    nbytes: int
    chained: bool


class Slot(NamedTuple):
    """The `number`th block of a group, which ends at token `end`. Blocks travel in the order of their slots."""

    end: int
    group: int
    number: int


@dataclass(frozen=True, slots=True)
class Chain:
    """The keys of one group's whole blocks."""

    group: Group
    kind: Kind
    keys: list[bytes]

    def needed(self, tokens: int) -> range:
        """The blocks that a hit of `tokens` tokens needs."""
        size, reach = self.group.block_tokens, self.group.reach
        return range(0 if reach is None else max(0, tokens - reach) // size, tokens // size)


@dataclass(frozen=True, slots=True)
class Prefix:
    """A token sequence as keys. Hits are multiples of `step`. Windows and states hang from the `anchor` chain."""

    chains: tuple[Chain, ...]
    anchor: Chain
    step: int
    tokens: int

    @property
    def whole_tokens(self) -> int:
        return self.tokens - self.tokens % self.step

    def whole_within(self, limit: int | None) -> int:
        """The longest hit that it could have, of `limit` tokens at most."""
        return self.whole_tokens if limit is None else min(self.whole_tokens, limit - limit % self.step)


def digest(*fields: bytes | str | int) -> bytes:
    """A hash of the fields in which no value can pass for its neighbour: each is preceded by its length."""
    state = sha256()
    for field in fields:
        data = field if isinstance(field, bytes) else str(field).encode(errors="surrogatepass")
        state.update(len(data).to_bytes(8, "little") + data)
    return state.digest()[:KEY_BYTES]


def split_salt(salt: str) -> tuple[str, str]:
    """A gateway's salt has its tenant's part, and then perhaps a client's. The first alone decides who owns a block."""
    owner, _, within = salt.partition(SALT_JOINT)
    return (owner, within) if owner and within else (salt, "")


def salt_tenant(salt: str) -> str:
    """The tenant of a vLLM `cache_salt`. A salt is a secret, and a tenant's name is on disk and shown to operators."""
    return digest("cache_salt", split_salt(salt)[0]).hex()


def salt_adapter(salt: str) -> str:
    """What the client's part of a salt adds to the end of the adapter's name, to divide its tenant's blocks."""
    within = split_salt(salt)[1]
    return digest("within", within).hex() if within else ""


def _compiled_keys(root: bytes, ids: list[int] | NDArray[np.uint32], block_tokens: int) -> list[bytes] | None:
    if not _COMPILED_FROM <= len(ids) <= MAX_TOKENS:
        return None
    from tierkv.native import key_chain

    chain = key_chain.prepare()
    return chain(root, ids, block_tokens) if chain else None


def _chain_keys(key: bytes, ids: NDArray[np.uint32], block_tokens: int, suffixes: Mapping[int, bytes]) -> list[bytes]:
    if not suffixes and (keys := _compiled_keys(key, ids, block_tokens)):
        return keys
    data, size, keys = ids.tobytes(), block_tokens * ids.itemsize, []
    for block in range(len(data) // size):
        key = sha256(key + data[block * size : (block + 1) * size] + suffixes.get(block, b"")).digest()
        keys.append(key := key[:KEY_BYTES])
    return keys


def token_array(tokens: Tokens) -> NDArray[np.uint32]:
    """One sequence as little-endian 32-bit ids. A batch of one is accepted."""
    if type(tokens) is list and 0 < len(tokens) <= MAX_TOKENS and type(tokens[0]) is int:
        with contextlib.suppress(struct.error):  # Several times as fast as numpy, which is left to name any fault.
            return np.frombuffer(struct.Struct(f"<{len(tokens)}I").pack(*tokens), "<u4")
    try:
        array = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"tokens must be a list, an array or a tensor of integers: {error}") from None
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(
            f"tokens must be one sequence of integer ids, not a {type(tokens).__name__} "
            f"of shape {list(array.shape)} and dtype {array.dtype}."
        )
    if array.size > MAX_TOKENS:
        raise InputError(f"A sequence may have {MAX_TOKENS:,} tokens, and this one has {array.size:,}.")
    if array.size and not 0 <= int(array.min()) <= int(array.max()) < 2**32:
        raise InputError(f"Token ids must be from 0 to 2**32 - 1, and these run from {array.min()} to {array.max()}.")
    return array.astype("<u4")


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise InputError(f"{what} must be text, not {name!r}.")
    if (length := len(name.encode(errors="surrogatepass"))) > MAX_NAME_BYTES:
        raise InputError(f"{what} may take {MAX_NAME_BYTES} bytes, and this one takes {length}.")
    return name


def _describe(group: Group) -> bytes:
    kind = "recurrent" if isinstance(group, Recurrent) else "latent" if isinstance(group, Latent) else "attention"
    return digest(kind, group.dtype_name, group.block_tokens, group.reach or 0, *group.shape(group.block_tokens))


def check_media(media: Media | None) -> Media:
    if media is None:
        return {}
    if not isinstance(media, Mapping):
        raise InputError(f"media must map a token position to a hash, not be a {type(media).__name__}.")
    for position, value in media.items():
        if not isinstance(position, int) or position < 0 or not isinstance(value, bytes | str):
            raise InputError(f"media must map a token position to bytes or text, not {position!r} to {value!r}.")
    return media


def _media_suffixes(media: Media, tokens: int, block_tokens: int) -> dict[int, bytes]:
    suffixes: dict[int, bytes] = {}
    for position in sorted(at for at in media if at < tokens):
        block = position // block_tokens
        suffixes[block] = suffixes.get(block, b"") + digest(position, media[position])
    return suffixes


class KeyMaker:
    """Turns tokens into a `Prefix` for one layout.

    Windows and states have gaps, so they cannot say which sequence descends from which. They hang from a group
    of full attention instead. Where none ends a block at each of their ends, `groups` gains a spine: a chain of
    one-byte blocks that holds no KV.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._step = layout.block_tokens
        self.identity = digest("tierkv-1", layout.model, layout.rank, layout.ranks, *map(_describe, layout.groups))
        self.groups = layout.groups
        finest = math.gcd(*(group.block_tokens for group in layout.groups))
        if not any(group.reach is None and group.block_tokens == finest for group in self.groups):
            self.groups += (_Spine(layers=1, width=1, dtype="float8_e5m2", block_tokens=finest),)
        self._anchor = next(i for i, g in enumerate(self.groups) if g.reach is None and g.block_tokens == finest)
        self._roots = lru_cache(maxsize=1024)(self._make_roots)

    def _make_roots(self, tenant: str, adapter: str) -> list[tuple[Group, Kind, bytes]]:
        return [
            (
                group,
                Kind(self._layout.model, tenant, group.block_bytes, chained=group.reach is None),
                digest(self.identity, number, tenant, adapter),
            )
            for number, group in enumerate(self.groups)
        ]

    def prefix(self, tokens: Tokens, tenant: str = "", adapter: str = "", media: Media | None = None) -> Prefix:
        roots = self._roots(check_name("tenant", tenant), check_name("adapter", adapter))
        if type(tokens) is list and (media is None or (isinstance(media, Mapping) and not media)):
            found = [_compiled_keys(key, tokens, group.block_tokens) or [] for group, _, key in roots]
            if all(found):
                chains = [Chain(group, kind, keys) for (group, kind, _), keys in zip(roots, found, strict=True)]
                return Prefix(tuple(chains), chains[self._anchor], self._step, len(tokens))
        array, chains = token_array(tokens), []
        for group, kind, key in roots:
            suffixes = _media_suffixes(check_media(media), len(array), group.block_tokens)
            chains.append(Chain(group, kind, _chain_keys(key, array, group.block_tokens, suffixes)))
        return Prefix(tuple(chains), chains[self._anchor], self._step, len(array))

    def of_keys(self, tenant: str, tokens: int, keys: Sequence[list[bytes]]) -> Prefix:
        """A prefix whose keys another process made."""
        roots = self._roots(check_name("tenant", tenant), "")
        if [len(own) for own in keys] != [tokens // group.block_tokens for group in self.groups]:
            raise InputError(f"These are not the keys of {tokens} tokens.")
        chains = [Chain(group, kind, own) for (group, kind, _), own in zip(roots, keys, strict=True)]
        return Prefix(tuple(chains), chains[self._anchor], self._step, tokens)

    def longer(self, prefix: Prefix, ids: NDArray[np.uint32], tenant: str, adapter: str, media: Media | None) -> Prefix:
        """The prefix of `ids`, which begin with those of `prefix` and will not change. Only new blocks are hashed.

        The two share their lists of keys, so those of the shorter one now run past its tokens.
        """
        for chain, (group, _, root) in zip(prefix.chains, self._roots(tenant, adapter), strict=True):
            size, done = group.block_tokens, len(chain.keys)
            suffixes = {n - done: data for n, data in _media_suffixes(media or {}, len(ids), size).items() if n >= done}
            chain.keys.extend(_chain_keys(chain.keys[-1] if done else root, ids[done * size :], size, suffixes))
        return Prefix(prefix.chains, prefix.anchor, self._step, len(ids))


class _Spine(Latent):
    def shape(self, tokens: int) -> tuple[int, ...]:
        return (1, 1, 1)
