"""The file that blocks are shipped in. It is a stored format, described in docs/disk-format.md."""

import os
import struct
from collections.abc import AsyncIterator, Awaitable, Callable

import numpy as np
import xxhash

from tierkv.cipher import SEAL_BYTES, Keyring, SealError
from tierkv.core.catalog import Label
from tierkv.errors import InputError
from tierkv.keys import KEY_BYTES, Kind
from tierkv.native.jit import Bytes

_MAGIC, _VERSION = b"tierkv archive\n\0", 1
_HEAD = struct.Struct("<16sHH16s")  # The magic, the version, whether it is sealed, and an id of its own.
_LABEL = struct.Struct(f"<{KEY_BYTES}s{KEY_BYTES}sI??BB")  # Key, parent, end, has a parent, chained, two lengths.
_LENGTH, _SUM_BYTES = struct.Struct("<I"), 8
_MOST_EXTRA = _LABEL.size + 2 * 255 + SEAL_BYTES


class Frames:
    """A frame's checksum or seal covers the archive's head and the frame's number, so none can be moved or left out."""

    def __init__(self, head: bytes, keyring: Keyring | None) -> None:
        self.head, self.count, self._keyring = head, 0, keyring

    @classmethod
    def new(cls, keyring: Keyring | None) -> "Frames":
        return cls(_HEAD.pack(_MAGIC, _VERSION, bool(keyring), os.urandom(16)), keyring)

    def _context(self) -> bytes:
        self.count += 1
        return self.head + self.count.to_bytes(8, "little")

    def _wrap(self, content: bytes) -> bytes:
        context = self._context()
        frame = self._keyring.seal(content, context) if self._keyring else content + _checksum(content, context)
        return _LENGTH.pack(len(frame)) + frame

    def block(self, label: Label, data: Bytes) -> bytes:
        kind = label.kind
        model, tenant = (name.encode(errors="surrogatepass") for name in (kind.model, kind.tenant))
        fields = label.key, label.parent, label.end, bool(label.parent), kind.chained, len(model), len(tenant)
        return self._wrap(b"".join((_LABEL.pack(*fields), model, tenant, data.data)))

    def end(self) -> bytes:
        return self._wrap(b"")

    def open(self, frame: Bytes) -> tuple[Label, Bytes] | None:
        """None at the end."""
        context, content = self._context(), frame[:-_SUM_BYTES]
        try:
            if self._keyring:
                content = np.frombuffer(bytearray(self._keyring.open(frame.data, context)), np.uint8)
            elif _checksum(content.data, context) != frame[-_SUM_BYTES:].tobytes():
                raise SealError("its checksum is wrong")
            return _parse(content) if len(content) else None
        except (SealError, struct.error, UnicodeError) as error:
            raise InputError(f"Block {self.count:,} of the archive cannot be read: {error}.") from None


def _checksum(content: bytes | memoryview, context: bytes) -> bytes:
    return xxhash.xxh3_64_digest(content, seed=xxhash.xxh3_64_intdigest(context))


def _parse(content: Bytes) -> tuple[Label, Bytes]:
    key, parent, end, has_parent, chained, model_bytes, tenant_bytes = _LABEL.unpack_from(content.data)
    names = struct.unpack_from(f"{model_bytes}s{tenant_bytes}s", content.data, _LABEL.size)
    model, tenant = (name.decode(errors="surrogatepass") for name in names)
    data = content[_LABEL.size + model_bytes + tenant_bytes :]
    if not (len(data) and end and (has_parent or chained)):
        raise struct.error("it describes no block")
    return Label(key, parent if has_parent else b"", Kind(model, tenant, len(data), chained), end), data


async def read_archive(
    read: Callable[[int, str], Awaitable[Bytes]], keyring: Keyring | None, max_block: int
) -> AsyncIterator[tuple[Label, Bytes]]:
    """`read` gives just so many bytes, or raises an InputError that says they were for this."""
    head = (await read(_HEAD.size, "the head of an archive")).tobytes()
    magic, version, sealed, _ = _HEAD.unpack(head)
    if magic != _MAGIC:
        raise InputError("This is not an archive that `tierkv export` wrote. If it is compressed, unpack it first.")
    if version > _VERSION:
        raise InputError(f"The archive has format {version}, and this tierkv reads up to {_VERSION}. Upgrade tierkv.")
    if sealed and not keyring:
        raise InputError("The archive is encrypted. Start the service with its key among encryption_keys.")
    frames = Frames(head, keyring if sealed else None)
    while True:
        what = f"block {frames.count + 1:,} of the archive, which is cut short"
        (length,) = _LENGTH.unpack((await read(_LENGTH.size, what)).data)
        if length > max_block + _MOST_EXTRA:
            raise InputError(f"Block {frames.count + 1:,} of the archive is damaged, or larger than max_block.")
        if (block := frames.open(await read(length, what))) is None:
            return
        if block[0].kind.nbytes > max_block:
            raise InputError(f"Block {frames.count:,} of the archive is larger than the service's max_block.")
        yield block
