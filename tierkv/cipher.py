"""Authenticated encryption of what leaves memory."""

import base64
import binascii
import hmac
import os
from collections.abc import Sequence
from functools import lru_cache

from tierkv.errors import ConfigError
from tierkv.extras import needs

_KEY_BYTES, _ID_BYTES, _SALT_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 4, 8, 12, 16
_HEAD_BYTES = _ID_BYTES + _SALT_BYTES + _NONCE_BYTES

SEAL_BYTES = _HEAD_BYTES + _TAG_BYTES


class SealError(Exception):
    """The bytes were changed, belong elsewhere, or were sealed with a key that is not here."""


def parse_keys(given: object) -> tuple[bytes, ...]:
    """Keys of 32 bytes, as bytes, hex or base64: one, a list, or text with commas. No error shows a key."""
    if isinstance(given, str):
        given = given.replace(",", " ").split()
    keys = [given] if isinstance(given, bytes) else given
    if not isinstance(keys, Sequence) or not keys:
        raise ConfigError("encryption_keys must be a key or a list of keys. Make one with `openssl rand -hex 32`.")
    return tuple(_parse_key(key, number) for number, key in enumerate(keys, 1))


def _parse_key(key: object, number: int) -> bytes:
    if isinstance(key, str):
        text = key.strip()
        standard = text.replace("-", "+").replace("_", "/")  # Base64 has two alphabets.
        try:
            key = bytes.fromhex(text) if len(text) == 2 * _KEY_BYTES else base64.b64decode(standard + "==")
        except (ValueError, binascii.Error):
            key = None
    if not isinstance(key, bytes) or len(key) != _KEY_BYTES:
        raise ConfigError(
            f"Key {number} of encryption_keys is not 32 bytes in hex or base64. Make one with `openssl rand -hex 32`."
        )
    return key


def _derive(key: bytes, purpose: bytes) -> bytes:
    return hmac.digest(key, purpose, "sha256")


class Keyring:
    """AES-256-GCM. The first key seals, and every key opens. Safe to use from many threads.

    Each keyring seals under a key of its own, derived with a random salt. So the limit of 2**32 random nonces holds
    for one process, and not for a whole fleet over the life of a key.
    """

    def __init__(self, keys: Sequence[bytes]) -> None:
        with needs("encryption", "Encryption"):
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        by_id = {_derive(key, b"id")[:_ID_BYTES]: key for key in keys}
        self.ids = tuple(by_id)  # They name the keys, and tell nothing about them.
        self._keys, self._invalid = by_id, InvalidTag
        self._head = self.ids[0] + os.urandom(_SALT_BYTES)
        self._cipher = lru_cache(1024)(lambda head: AESGCM(_derive(by_id[head[:_ID_BYTES]], b"seal" + head)))

    def seal(self, plain: bytes | memoryview, context: bytes) -> bytes:
        """`SEAL_BYTES` longer than `plain`, and starts with its key's id. It opens only with the same `context`."""
        nonce = os.urandom(_NONCE_BYTES)
        return self._head + nonce + self._cipher(self._head).encrypt(nonce, plain, context)

    def open(self, sealed: bytes | memoryview, context: bytes) -> bytes:
        view = memoryview(sealed)
        head, nonce = bytes(view[: _ID_BYTES + _SALT_BYTES]), bytes(view[_ID_BYTES + _SALT_BYTES : _HEAD_BYTES])
        if len(view) < SEAL_BYTES or head[:_ID_BYTES] not in self._keys:
            raise SealError("it was not sealed with any of the keys")
        try:
            return self._cipher(head).decrypt(nonce, view[_HEAD_BYTES:], context)
        except self._invalid:
            raise SealError("its seal is broken") from None

    def blind(self, name: bytes) -> list[bytes]:
        """A stand-in for a name under each key, the first key's first."""
        return [_derive(key, b"name" + name)[:16] for key in self._keys.values()]
