"""Blocks as the disk's records, one to an object, on a server that knows only names and values."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from tierkv.cipher import Keyring, SealError
from tierkv.directory.matching import match
from tierkv.disk.codec import Codec, Geometry, warm_up
from tierkv.disk.record import DamageError, pack_record, unpack_record
from tierkv.errors import ConfigError
from tierkv.keys import Prefix
from tierkv.native.jit import Bytes
from tierkv.remote.address import Address, parse_address
from tierkv.remote.below import Batch, Reader, Spot
from tierkv.remote.names import Names
from tierkv.remote.presence import Presence
from tierkv.settings import Settings

_log = logging.getLogger("tierkv")
_IDLE_SECONDS, _LONGEST_SECONDS = 7 * 86_400, 1e8
_DELETED_AT_ONCE = 1000


class Server(Protocol):
    batches: Sequence[int]  # How many names it is worth asking about in the first round trip, the second, and so on.
    charges: bool  # Each name costs a request, and to ask about it does not renew it.

    def refuses(self, error: BaseException) -> bool:
        """Whether the error comes of a wrong setting, and not of an outage."""

    def has(self, names: Sequence[str], renew: bool = False) -> list[bool]: ...
    def get(self, names: Sequence[str], renew: bool = False) -> list[bytes | None]: ...
    def put(self, items: Sequence[tuple[str, bytes | memoryview]], lasting: bool = False) -> None: ...
    def names(self, start: str) -> Iterator[str]: ...
    def delete(self, names: Sequence[str]) -> None: ...
    def close(self) -> None: ...


def _open_server(address: Address, settings: Settings) -> Server:
    timeout = min(max(settings.timeout, 1), _LONGEST_SECONDS)
    if address.scheme == "s3":
        from tierkv.remote.s3 import Bucket

        return Bucket(address, timeout)
    from tierkv.remote.valkey import Valkey

    return Valkey(address, timeout, min(settings.max_idle or _IDLE_SECONDS, _LONGEST_SECONDS))


def _blind(keyring: Keyring, number: int, name: bytes) -> bytes:
    return keyring.blind(name)[number]


class Records:
    """With encryption a block has a name under each key. It is written under the first, and looked for under all."""

    reads_at_once = 3

    def __init__(self, settings: Settings) -> None:
        assert settings.remote is not None
        self._address = address = parse_address(settings.remote)
        self.name = f"shared tier at {address}"
        self._keyring = keyring = Keyring(settings.encryption_keys) if settings.encryption_keys else None
        start = f"{address.prefix}blocks/"
        plain = Names(start, lambda name: name)
        blind = [Names(start, partial(_blind, keyring, n)) for n in range(len(keyring.ids))] if keyring else []
        self._names, self._names_to_delete = blind or [plain], [*blind, plain]
        self._codec = settings.codec
        # A call takes the `Presence` before it asks, and a deletion replaces it. So no late answer outlives one.
        self._presence, self._is_listed = Presence(), not keyring
        self._server = _open_server(address, settings)
        warm_up()

    def check(self) -> None:
        self._presence = Presence()  # After an outage it may be another server.
        try:
            known = self._listed_keys()
        except Exception as error:
            if not self._server.refuses(error):
                raise
            raise ConfigError(f"The {self.name} refuses the store: {self.describe(error)}") from None
        with contextlib.suppress(Exception):  # Only a write must wait for this. A reader may lack the right.
            self._list_own_key(known)

    def _list_own_key(self, known: list[str]) -> None:
        if self._keyring and (own := self._keyring.ids[0].hex()) not in known:
            self._is_listed = False
            self._server.put([(f"{self._address.prefix}keys", " ".join([*known, own]).encode())], lasting=True)
        self._is_listed = True

    def _listed_keys(self) -> list[str]:
        """The server lists the ids of the keys in use. Without that, a wrong key would look like an empty cache."""
        name, own = f"{self._address.prefix}keys", [key.hex() for key in self._keyring.ids] if self._keyring else []
        known = (self._server.get([name])[0] or b"").decode(errors="replace").split()
        if known and not set(known) & set(own):
            raise ConfigError(
                f"The blocks on {self._address} are encrypted with a key that is not in encryption_keys. Nothing was "
                f"changed. Give that key too, or use another prefix. If the key is lost, remove {name!r} there."
            )
        return known

    def describe(self, error: Exception) -> str:
        return self._address.scrub(str(error) or type(error).__name__).rstrip(". ") + "."

    def _batches(self) -> Iterator[int]:
        return itertools.chain(self._server.batches, itertools.repeat(self._server.batches[-1]))

    def _note(self, presence: Presence, names: Names, spots: Sequence[Spot], present: Iterable[bool]) -> None:
        if self._server.charges and names is self._names[0]:
            presence.note(spots, present)

    def find(self, prefix: Prefix, lacking: Sequence[Spot], limit: int) -> Iterator[list[bytes]]:
        """Asks about full attention from the start, then about windows and states from the end."""
        chained = [chain.kind.chained for chain in prefix.chains]
        todo = sorted(
            lacking, key=lambda spot: (not chained[spot.chain], spot.end * (1 if chained[spot.chain] else -1))
        )
        unseen, absent, sizes = {spot.key for spot in lacking}, set[bytes](), self._batches()
        while todo:
            asked, todo = todo[: (size := next(sizes))], todo[size:]
            lost, presence = asked, self._presence
            for names in self._names:
                if lost:
                    self._note(presence, names, lost, present := self._server.has(names.of_blocks(prefix, lost)))
                    lost = _without(lost, present)
            absent.update(spot.key for spot in lost)
            unseen.difference_update(found := [spot.key for spot in asked if spot.key not in absent])
            yield found
            if not isinstance(prefix, Batch):  # Each page of a batch may be of use alone.
                hoped = match(prefix, lambda key: key not in absent, limit)
                proven = match(prefix, lambda key: key not in unseen, limit)
                todo = [spot for spot in todo if proven < hoped >= spot.end]

    def reading(self, prefix: Prefix, tokens: int) -> contextlib.AbstractContextManager[Reader]:
        return contextlib.nullcontext(partial(self.read, prefix))

    def read(self, prefix: Prefix, wanted: Sequence[Spot]) -> tuple[dict[bytes, Bytes], int]:
        blocks, damaged, codec, presence = dict[bytes, Bytes](), [], Codec(), self._presence
        for names in self._names:
            if not (wanted := [spot for spot in wanted if spot.key not in blocks]):
                break
            called = names.of_blocks(prefix, wanted)
            for spot, name, value in zip(wanted, called, self._server.get(called, renew=True), strict=True):
                if value is None:
                    continue
                block = np.empty(prefix.chains[spot.chain].kind.nbytes, np.uint8)
                try:
                    record = self._keyring.open(value, spot.key) if self._keyring else value
                    unpack_record(codec, spot.key, np.frombuffer(record, np.uint8), block)
                    blocks[spot.key] = block
                except (DamageError, SealError) as error:
                    _log.warning("The record of block %s on %s is dropped: %s", spot.key.hex(), self._address, error)
                    damaged.append(name)
            self._note(presence, names, wanted, (spot.key in blocks for spot in wanted))
        if damaged:
            with contextlib.suppress(Exception):  # So that the next put writes them again. A reader may lack the right.
                self._server.delete(damaged)
        return blocks, len(damaged)

    def missing(self, prefix: Prefix, offered: Sequence[Spot]) -> list[Spot]:
        def has(spots: Sequence[Spot]) -> list[bool]:
            return self._server.has(self._names[0].of_blocks(prefix, spots), renew=True)

        if self._server.charges:
            return self._presence.missing(prefix, offered, has, self._batches())
        return _without(offered, has(offered[::-1])[::-1])  # The tail is renewed first, so that it is evicted first.

    def write(self, prefix: Prefix, blocks: Sequence[tuple[Spot, Bytes, Geometry]]) -> None:
        if not self._is_listed:
            self._list_own_key(self._listed_keys())
        codec, values, presence = Codec(), list[bytes | memoryview](), self._presence
        codec.choice = self._codec
        for spot, block, shape in blocks:
            record = pack_record(codec, spot.key, block, shape).data
            values.append(self._keyring.seal(record, spot.key) if self._keyring else record)
        spots = [spot for spot, _, _ in blocks]
        self._server.put(list(zip(self._names[0].of_blocks(prefix, spots), values, strict=True)))
        self._note(presence, self._names[0], spots, itertools.repeat(True))

    def delete(self, prefix: Prefix | None, model: str | None, tenant: str | None) -> int:
        try:
            return self._delete(prefix, model, tenant)
        finally:
            self._presence = Presence()

    def _delete(self, prefix: Prefix | None, model: str | None, tenant: str | None) -> int:
        count = 0
        for names in self._names_to_delete:
            if prefix:
                doomed = iter(names.doomed(prefix, self._server.names(names.tree(prefix))))
            else:
                part = names.of_model(model)
                doomed = (name for name in self._server.names(names.of_tenant(tenant)) if part in name)
            while some := list(itertools.islice(doomed, _DELETED_AT_ONCE)):
                self._server.delete(some)
                count += len(some)
        return count

    def close(self) -> None:
        self._server.close()


def _without(spots: Sequence[Spot], present: Sequence[bool]) -> list[Spot]:
    return [spot for spot, is_there in zip(spots, present, strict=True) if not is_there]
