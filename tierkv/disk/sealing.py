"""What goes round each record, entry and pin on its way to a file: a checksum, and with keys, encryption."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_digest

from tierkv.cipher import SEAL_BYTES, Keyring, SealError
from tierkv.disk.record import DamageError
from tierkv.errors import FolderError
from tierkv.native.jit import Bytes

KEY_ID_BYTES = 4
CHECKSUM_BYTES = 8
_ENCRYPTED = b"\x02"  # No plain entry or pin starts with it.


class Seals:
    """A sound checksum under a key that is not here is an error and not damage, so a wrong key destroys nothing."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self.keyring = Keyring(keys) if keys else None
        self.record_extra = SEAL_BYTES if keys else 0
        self.value_extra = len(_ENCRYPTED) + SEAL_BYTES + KEY_ID_BYTES if keys else 0

    def seal_record(self, key: bytes, record: Bytes) -> Bytes:
        return np.frombuffer(self.keyring.seal(record.data, b"record" + key), np.uint8) if self.keyring else record

    def open_record(self, key: bytes, record: Bytes) -> Bytes:
        return np.frombuffer(self._open(record.data, b"record" + key), np.uint8) if self.keyring else record

    def seal_value(self, table: bytes, name: bytes, body: bytes, key_id: bytes = b"") -> bytes:
        """The seal covers the value's LMDB key too. `key_id` names one more key that the value is no use without."""
        if self.keyring:
            body = _ENCRYPTED + self.keyring.seal((key_id or self.keyring.ids[0]) + body, table + name)
        return xxh3_64_digest(name + body) + body

    def open_value(self, table: bytes, name: bytes, value: bytes, tally: Counter[bytes]) -> tuple[bytes, bytes]:
        """The body and the `key_id`. Counts the keys that it needs in `tally`."""
        body = value[CHECKSUM_BYTES:]
        if not body or value[:CHECKSUM_BYTES] != xxh3_64_digest(name + body):
            raise DamageError("its checksum is wrong")
        if not self.keyring:
            return body, b""
        if body[:1] != _ENCRYPTED or len(body) < self.value_extra:
            raise DamageError("it is not encrypted")
        own_id = self._require(body[1 : 1 + KEY_ID_BYTES])
        body = self._open(body[1:], table + name)
        key_id = self._require(body[:KEY_ID_BYTES])
        for needed in {own_id, key_id}:
            tally[needed] += 1
        return body[KEY_ID_BYTES:], key_id

    def _require(self, key_id: bytes) -> bytes:
        assert self.keyring is not None
        if key_id not in self.keyring.ids:
            raise FolderError(
                f"The cache folder holds data encrypted with key {key_id.hex()}, which is not among the keys given "
                f"({', '.join(given.hex() for given in self.keyring.ids)}). None of it was changed. Add that key to "
                "encryption_keys. If it is lost, delete the folder."
            )
        return key_id

    def _open(self, sealed: bytes | memoryview, context: bytes) -> bytes:
        assert self.keyring is not None
        try:
            return self.keyring.open(sealed, context)
        except SealError as error:
            raise DamageError(str(error)) from None
