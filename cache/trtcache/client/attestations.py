"""Getting attestations from a server, or from the local copies while the server is down."""

import re
from collections.abc import Callable
from dataclasses import astuple

from trtcache.aliases import AliasedEngine
from trtcache.client.download_cache import DownloadCache
from trtcache.client.signatures import Verifier
from trtcache.client.transport import RetryPolicy, ServiceDownError, Transport
from trtcache.errors import NotFoundError, SignatureInvalidError
from trtcache.record import Record
from trtcache.signatures.statements import EngineClaims

AliasCheck = Callable[[bytes | None, Record], AliasedEngine]


class RemoteAttestations:
    """An attestation is saved once it has been verified, and a saved one is verified again at every use."""

    def __init__(self, transport: Transport, copies: DownloadCache, verifier: Verifier, brief: RetryPolicy) -> None:
        """`brief` limits the wait for a server that is down, if a saved attestation can be used instead."""
        self.verifier = verifier
        self._transport = transport
        self._copies = copies
        self._brief = brief

    def check_engine(
        self, key: str, sha256: str | None, record: Record | None, policy: RetryPolicy, *, is_offline: bool = False
    ) -> EngineClaims:
        request = f"{self._transport.url} {key} {sha256}"
        if is_offline:
            return self.verifier.check_engine(self._saved(request, f"the engine {key}"), key, sha256, record)
        if saved := self._copies.saved_attestation(request):
            policy = RetryPolicy(*map(min, astuple(policy), astuple(self._brief)))
        try:
            data = self._get(f"/engines/{key}", policy)
        except ServiceDownError:
            if (data := saved) is None:
                raise
        claims = self.verifier.check_engine(data, key, sha256, record)
        if data and data != saved:
            self._copies.save_attestation(request, data)
        return claims

    def check_alias(
        self, check: AliasCheck, request: str, path: str, etag: str, record: Record, policy: RetryPolicy
    ) -> AliasedEngine:
        """Check the server's answer for an alias. Its ETag names its revision, in case the alias moves meanwhile."""
        revision = re.search(r"[0-9]{1,18}", etag)
        signed = check(data := self._get(path, policy, revision[0] if revision else None), record)
        if data and data != self._copies.saved_attestation(request):
            self._copies.save_attestation(request, data)
        return signed

    def check_saved_alias(self, check: AliasCheck, request: str, name: str, record: Record) -> AliasedEngine:
        return check(self._saved(request, f"the alias {name}"), record)

    def _get(self, path: str, policy: RetryPolicy, revision: str | None = None) -> bytes | None:
        try:
            return self._transport.call("GET", f"{path}/attestation", policy, params={"revision": revision}).content
        except NotFoundError:
            return None

    def _saved(self, request: str, subject: str) -> bytes:
        if (data := self._copies.saved_attestation(request)) is None:
            raise SignatureInvalidError(
                f"The service is down, and the local copy of {subject} has no signature. Fetch it with the trusted key "
                "once the service is back."
            )
        return data
