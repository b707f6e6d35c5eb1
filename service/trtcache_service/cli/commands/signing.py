"""`trtcache sign`, `trtcache attestation` and `trtcache signing-key`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, reported_failures, say
from trtcache_service.cli.connection import CacheLocation, key_or_alias
from trtcache_service.cli.flags import common

key_app = Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Create the key pair that signs and verifies engines."
)

_KeyOrAlias = Annotated[str, Argument(metavar="KEY|ALIAS", help="An engine's key or its first digits, or an alias.")]


@key_app.command()
def create(
    file: Annotated[Path, Argument(help="The private key to write. The public key goes to FILE.pub.")],
    as_json: common.AsJson = False,
) -> None:
    """Write a new ECDSA P-256 key pair, and print the path of the public key."""
    from trtcache_service.engines.signing.key import create_signing_key

    with reported_failures(as_json=as_json):
        public, key_id = create_signing_key(file)
    say(f"The key {key_id[:12]} is written. Keep {file} secret, and name it in TRTCACHE_SIGNING_KEY on the server.")
    say(f"Give {public} to the nodes, as --verify-key or TRTCACHE_VERIFY_KEY.")
    print(json.dumps({"private": str(file), "public": str(public), "id": key_id}, indent=2) if as_json else public)


@with_flag_groups
def sign(*, name: _KeyOrAlias, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Vouch for an engine as it is stored now, or for an alias's revision and all its engines.

    Use it for imports, for what was stored before there was a key, and after changing the key. The engines that an
    alias keeps for a rollback are signed again too, if a trusted key has signed them.
    """
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        signed = cache.sign(key_or_alias(cache, name))
    print_warnings(signed.warnings)
    if as_json:
        print(signed.model_dump_json(indent=2))
        return
    for it in signed.items:
        subject = it.key or f"{it.alias} revision {it.revision}"
        print(f"{'signed' if it.is_new else 'already signed'} {subject}, with the key {signed.key_id[:12]}")


@with_flag_groups
def attestation(
    *,
    name: _KeyOrAlias,
    revision: Annotated[int | None, Option(min=1, max=10**18, help="An alias's revision. Default: the newest.")] = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Print the Sigstore bundle of an engine or an alias, for a tool such as cosign. It is not verified here."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        print(json.dumps(cache.attestation(key_or_alias(cache, name), revision)))
