"""Encrypting one value, and the keys with which a transaction does so.

An encrypted value is a mark, its key's id, a nonce and the ciphertext. Neither JSON nor MessagePack can begin with the
mark, so encrypted and plain values can share a column while a rotation is under way.
"""

import base64
import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from counterfoil.core.errors import CounterfoilError, InvalidInput, Unavailable

VARIABLE = "COUNTERFOIL_ENCRYPTION_KEYS"
NONE = "none"
"""Stands for no encryption, both in the variable and as a key's id."""
BYTES_MARK, TEXT_MARK = b"\xc1", "~"
ID_LENGTH = 8
_NONCE = 12
_KEY = re.compile(r"cfe_([0-9a-f]{8})_([\w-]{43})", re.ASCII)


class Key:
    def __init__(self, secret: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

        self.id = _id_of(secret)
        # With random nonces plain GCM is good for 2^32 values, which a busy server writes within weeks.
        self._cipher = AESGCMSIV(secret)

    def encrypt(self, data: bytes) -> bytes:
        nonce = os.urandom(_NONCE)
        return nonce + self._cipher.encrypt(nonce, b"\0" + data, None)  # Some OpenSSLs refuse an empty message.

    def decrypt(self, encrypted: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(encrypted[:_NONCE], encrypted[_NONCE:], None)[1:]
        except (InvalidTag, ValueError):
            raise _damaged(self.id) from None


def _id_of(secret: bytes) -> str:
    return hashlib.sha256(b"counterfoil key id" + secret).hexdigest()[:ID_LENGTH]


def _damaged(id: str) -> CounterfoilError:
    return CounterfoilError(
        f"A stored value does not pass the check of its encryption key {id}, so it has been altered or damaged. "
        "Restore it from a backup.",
        code="damaged",
    )


def new_key() -> str:
    secret = os.urandom(32)
    return f"cfe_{_id_of(secret)}_{base64.urlsafe_b64encode(secret).decode().rstrip('=')}"


def keys_in_environment() -> dict[str, Key | None]:
    """Return the environment's keys by id, in order. The id in a key's text shows a typing error before any write."""
    keys: dict[str, Key | None] = {}
    for number, text in enumerate(os.environ.get(VARIABLE, "").replace(",", " ").split(), 1):
        match = _KEY.fullmatch(text)
        key = Key(base64.urlsafe_b64decode(f"{match[2]}=")) if match else None
        if text != NONE and not (match and key and key.id == match[1]):
            raise InvalidInput(
                f"Entry {number} of ${VARIABLE} is not a key, or was not copied exactly. The variable holds keys "
                "from `counterfoil encryption new-key`, separated by commas.",
                code="bad_encryption_key",
            )
        keys[key.id if key else NONE] = key
    return keys


def missing(ids: list[str], keys: Mapping[str, Key | None]) -> Unavailable:
    held = ", ".join(id for id in keys if id != NONE)
    return Unavailable(
        f"The database is encrypted with the key{'s' * (len(ids) > 1)} {', '.join(ids)}, and this process has "
        f"{f'only {held}' if held else 'no key'}. Nothing was changed. Add {'them' if len(ids) > 1 else 'that key'} "
        f"to ${VARIABLE} and start again.",
        code="encryption_key_missing",
    )


@dataclass(frozen=True)
class Encryption:
    """A process's keys, and what it last read in the keyring. It is empty for a database that is opened as stored."""

    keys: Mapping[str, Key | None] = field(default_factory=dict)
    key_version: str | None = None
    writer: Key | None = None
    secret: bytes | None = field(default=None, repr=False)
    new_key_id: str | None = None
    """The id of the process's first key, if the keyring does not have that key yet."""

    def digest(self, text: str) -> str:
        """Return a keyed digest, which cannot be checked against a guess without the database's secret."""
        assert self.secret is not None, "A database that is taken as stored has no secret."
        return hmac.digest(self.secret, text.encode(errors="surrogatepass"), "sha256").hex()

    def _key(self, id: str) -> Key:
        if (key := self.keys.get(id)) is None:
            raise missing([id], self.keys)
        return key

    def decrypt_bytes(self, stored: bytes) -> bytes:
        return self._key(stored[1 : 1 + ID_LENGTH].decode(errors="replace")).decrypt(stored[1 + ID_LENGTH :])

    def decrypt_text(self, stored: str) -> bytes:
        key = self._key(stored[1 : 1 + ID_LENGTH])
        try:
            return key.decrypt(base64.b64decode(stored[1 + ID_LENGTH :]))
        except ValueError:
            raise _damaged(key.id) from None


def encrypt_bytes(key: Key, data: bytes) -> bytes:
    return BYTES_MARK + key.id.encode() + key.encrypt(data)


def encrypt_text(key: Key, text: str) -> str:
    return TEXT_MARK + key.id + base64.b64encode(key.encrypt(text.encode())).decode()


AS_STORED = Encryption()
current: ContextVar[Encryption] = ContextVar("counterfoil_encryption", default=AS_STORED)
"""The present transaction's keys. Column types are shared by all databases, so this is how they find them."""
