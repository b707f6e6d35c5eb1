"""The private key. No message names its path, because messages go to logs and to callers."""

import os
from contextlib import ExitStack
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trtcache.errors import InvalidOptionsError
from trtcache.signatures.bundle import MAX_KEY_FILE_BYTES, Bundle, key_id
from trtcache.support import durable
from trtcache.support.text import decode_text

_WHAT = "The file that --signing-key or TRTCACHE_SIGNING_KEY names"
_REMEDY = "Give the path of the private key from `trtcache signing-key create`."


class SigningKey:
    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key
        self.public_pem = key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        self.id = key_id(self.public_pem)

    def sign(self, payload: bytes) -> str:
        """Return the bundle for a statement."""
        algorithm = ec.ECDSA(hashes.SHA256())
        return Bundle.signed(payload, lambda data: self._key.sign(data, algorithm), self.public_pem).dump()


def read_signing_key(path: Path) -> SigningKey:
    try:
        with path.open("rb") as file:
            text = decode_text(file.read(MAX_KEY_FILE_BYTES), errors="replace")
    except OSError as error:
        raise InvalidOptionsError(f"{_WHAT} cannot be read: {error.strerror}. {_REMEDY}") from None
    if "ENCRYPTED" in text:
        raise InvalidOptionsError(f"{_WHAT} holds a key with a password, which a service cannot type. {_REMEDY}")
    try:
        key = serialization.load_pem_private_key(text.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        fault = "holds a public key" if "PUBLIC KEY" in text else "is not a private key in PEM"
        raise InvalidOptionsError(f"{_WHAT} {fault}. {_REMEDY}") from None
    if not (isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InvalidOptionsError(f"{_WHAT} holds a key that is not ECDSA P-256. {_REMEDY}")
    return SigningKey(key)


def create_signing_key(path: Path) -> tuple[Path, str]:
    """Write a new key pair, and return the public key's path and id. An existing file is never overwritten."""
    key, public = ec.generate_private_key(ec.SECP256R1()), Path(f"{path}.pub")
    private_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for place, data, mode in ((path, private_pem, 0o600), (public, SigningKey(key).public_pem, 0o644)):
            try:
                descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                raise InvalidOptionsError(
                    f"{str(place)!r} exists, and a key that is overwritten is lost. Choose another name."
                ) from None
            undo.callback(place.unlink)
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
            durable.sync(place)
        durable.sync(path.parent)
        undo.pop_all()
    return public, SigningKey(key).id
