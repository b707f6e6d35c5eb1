"""`trtcache token`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from trtcache.cli.output import print_table, print_warnings, reported_failures
from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.flags import common

app = Typer(no_args_is_help=True, help="Create, list and revoke access tokens. A running server sees changes at once.")

_Name = Annotated[str, Argument(help="The name of the token's holder, such as ci. The server's log shows it.")]
_Scope = Annotated[
    Literal["read", "build", "admin"],
    Option(case_sensitive=False, help="What the token may do. build includes read, and admin includes both."),
]


_Aliases = Annotated[
    list[str] | None,
    Option(
        help="Let it change only the aliases that match this glob, such as 'speech-*'. It may then also delete and "
        "import them. Repeat it for several."
    ),
]


@app.command()
def create(
    name: _Name, scope: _Scope = "read", aliases: _Aliases = None, tokens_file: common.TokensFile = None
) -> None:
    """Create a token, and print it. Only its hash is stored."""
    from trtcache_service.tokens import create_token

    with reported_failures():
        token = create_token(path := _path(tokens_file), name, scope, aliases or ())
    if aliases and scope == "read":
        print_warnings(["A token with the scope read changes no alias, and reads all. Did you mean --scope build?"])
    print(f"This token is shown only once. Serve with --tokens-file {path}", file=sys.stderr)
    print(token)


@app.command("list")
def list_tokens(tokens_file: common.TokensFile = None, as_json: common.AsJson = False) -> None:
    """Print each token's name, scope and alias patterns."""
    from trtcache_service.tokens import read_grants

    with reported_failures(as_json=as_json):
        grants = read_grants(_path(tokens_file)).values()
    if as_json:
        print(json.dumps([{name: it for name, it in asdict(grant).items() if it} for grant in grants], indent=2))
    else:
        rows = [[grant.name, grant.scope, ",".join(grant.aliases)] for grant in grants]
        print_table(["NAME", "SCOPE", "ALIASES" * any(grant.aliases for grant in grants)], rows)


@app.command()
def revoke(name: _Name, tokens_file: common.TokensFile = None) -> None:
    """Revoke a token, so that servers no longer accept it."""
    from trtcache_service.tokens import revoke_token

    with reported_failures():
        revoke_token(_path(tokens_file), name)


def _path(flag: Path | None) -> Path:
    from trtcache_service.settings import Settings

    if (path := Settings.from_flags(tokens_file=flag).tokens_file) is None:
        raise InvalidOptionsError("No tokens file is named. Give --tokens-file, or set TRTCACHE_TOKENS_FILE.")
    return path
