"""Sigstore bundles: an in-toto statement in a DSSE envelope, signed with ECDSA P-256.

Signatures are verified with PyCryptodome, because `cryptography` would take the light install over its size limit.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trtcache.errors import InvalidOptionsError, SignatureInvalidError, listed
from trtcache.support.text import decode_text

MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json"
PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_BUNDLE_BYTES = 16 << 20
MAX_KEY_FILE_BYTES = 64 << 10
_PUBLIC_PEM = re.compile(r"-----BEGIN PUBLIC KEY-----([^-]*)-----END PUBLIC KEY-----")


def key_id(public_pem: bytes) -> str:
    """The hint by which a bundle names its key."""
    return hashlib.sha256(public_pem).hexdigest()


def verify_key_path(given: str | os.PathLike[str] | None) -> Path | None:
    """The file of trusted keys: the given one, or else that of the environment.

    An empty value probably comes from an unset shell variable, and must not turn verification off.
    """
    if (value := os.environ.get("TRTCACHE_VERIFY_KEY") if given is None else given) is None:
        return None
    if Path(os.fspath(value).strip()) == Path():  # An empty flag arrives as the path ".".
        raise InvalidOptionsError(
            f"{'TRTCACHE_VERIFY_KEY' if given is None else '--verify-key or verify_key'} is empty. Give the path of a "
            "file of trusted public keys, or do not set it at all to verify nothing."
        )
    return Path(value)


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


@dataclass(frozen=True)
class Bundle:
    payload: bytes
    signature: bytes
    key_id: str  # The id is not signed, so it only tells which key to try first.

    @classmethod
    def signed(cls, payload: bytes, sign: Callable[[bytes], bytes], public_pem: bytes) -> Self:
        return cls(payload, sign(_signed_bytes(payload)), key_id(public_pem))

    @classmethod
    def parse(cls, data: str | bytes, subject: str) -> Self:
        """Read a bundle without checking its signature. `subject` names the engine or alias in the error."""
        try:
            members = json.loads(data if len(data) <= MAX_BUNDLE_BYTES else "")
            envelope, hint = members["dsseEnvelope"], members["verificationMaterial"]["publicKey"]["hint"]
            if (members["mediaType"], envelope["payloadType"]) == (MEDIA_TYPE, PAYLOAD_TYPE):
                encoded = envelope["payload"], envelope["signatures"][0]["sig"]
                payload, signature = (base64.b64decode(it, validate=True) for it in encoded)
                return cls(payload, signature, str(hint))
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise SignatureInvalidError(f"The attestation of {subject} is damaged. `trtcache sign` makes a new one.")

    def dump(self) -> str:
        envelope = {
            "payload": base64.b64encode(self.payload).decode(),
            "payloadType": PAYLOAD_TYPE,
            "signatures": [{"sig": base64.b64encode(self.signature).decode()}],
        }
        material = {"publicKey": {"hint": self.key_id}}
        return json.dumps({"mediaType": MEDIA_TYPE, "verificationMaterial": material, "dsseEnvelope": envelope})


class TrustedKeys:
    """Public keys. A signature by any one of them is accepted, which lets a key be replaced without downtime."""

    def __init__(self, pems: Iterable[bytes]) -> None:
        """Raises ValueError for a key that is not ECDSA P-256."""
        from Cryptodome.PublicKey import ECC  # Only a process that has keys pays for this import.

        keys = [ECC.import_key(pem) for pem in pems]
        if any(key.curve != "NIST P-256" for key in keys):
            raise ValueError("a key is on another curve")
        self._keys = {f"{key.export_key(format='PEM')}\n".encode(): key for key in keys}
        self.pems = list(self._keys)
        self.ids = list(map(key_id, self.pems))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file of one or more PEM blocks. Any text between the blocks is a comment."""
        what = f"The key file {str(path)!r:.200} (--verify-key or TRTCACHE_VERIFY_KEY)"
        remedy = "Give the path of the .pub file from `trtcache signing-key create`, or of several such files joined."
        if "-----BEGIN" in str(path):
            raise InvalidOptionsError(f"--verify-key or TRTCACHE_VERIFY_KEY holds a key's text. {remedy}")
        try:
            with path.expanduser().open("rb") as file:
                data = file.read(MAX_KEY_FILE_BYTES + 1)
        except OSError as error:
            raise InvalidOptionsError(f"{what} cannot be read: {error.strerror}. {remedy}") from None
        if len(data) > MAX_KEY_FILE_BYTES:
            raise InvalidOptionsError(f"{what} is over {MAX_KEY_FILE_BYTES:,} bytes, the limit. {remedy}")
        if "PRIVATE KEY-----" in (text := decode_text(data, errors="replace")):
            raise InvalidOptionsError(f"{what} holds a private key, which only the signer may have. {remedy}")
        if not (blocks := _PUBLIC_PEM.findall(text)) or len(blocks) != text.count("-----BEGIN"):
            raise InvalidOptionsError(f"{what} must hold whole PEM blocks of the type PUBLIC KEY alone. {remedy}")
        try:
            return cls(base64.b64decode("".join(block.split()), validate=True) for block in blocks)
        except (ValueError, IndexError, TypeError):
            raise InvalidOptionsError(f"{what} holds a key that is damaged, or not ECDSA P-256. {remedy}") from None

    def have_signed(self, bundle: Bundle) -> bool:
        from Cryptodome.Hash import SHA256
        from Cryptodome.Signature import DSS

        digest = SHA256.new(_signed_bytes(bundle.payload))
        for pem in sorted(self._keys, key=lambda pem: key_id(pem) != bundle.key_id):
            try:
                DSS.new(self._keys[pem], "fips-186-3", "der").verify(digest, bundle.signature)
            except ValueError:
                continue
            return True
        return False

    def verified(self, data: str | bytes | None, subject: str, remedy: str | None = None) -> Bundle:
        """Return the bundle if one of these keys has signed it. None stands for a missing attestation.

        `remedy` replaces the usual advice for a signature that is missing, or is by another key.
        """
        if data is None:
            remedy = remedy or "If you trust where it came from, run `trtcache sign` on it."
            raise SignatureInvalidError(f"There is no signature for {subject}. {remedy}")
        if self.have_signed(bundle := Bundle.parse(data, subject)):
            return bundle
        if bundle.key_id in self.ids:
            raise SignatureInvalidError(
                f"The attestation of {subject} was changed after it was signed. Find out why before you sign it again."
            )
        remedy = remedy or "If that key is yours, add it to the file of trusted keys."
        raise SignatureInvalidError(
            f"The attestation of {subject} is signed by the key {bundle.key_id[:12]!r}, and the trusted keys are "
            f"{listed(it[:12] for it in self.ids)}. {remedy}"
        )
