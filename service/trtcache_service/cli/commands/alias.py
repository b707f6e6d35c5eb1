"""`trtcache alias`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_table, print_warnings, progress_display, reported_failures, say
from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.connection import CacheLocation, expand_key
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.options import parse_recipe
from trtcache_service.sources import data_file

if TYPE_CHECKING:
    from trtcache.aliases import Alias, AliasKeys, Revision
    from trtcache.client.client import Expected
    from trtcache_service.local_cache import Cache

app = Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Manage aliases. An alias is a name, such as detector:prod, that points at one engine for each target.",
)

_Name = Annotated[str, Argument(help="The alias, as NAME or NAME:TAG, such as detector:prod.")]
_IfMatch = Annotated[
    int | None, Option(min=0, help="Fail unless the alias is at this revision. 0 means that it must not exist.")
]


_Keys = Annotated[
    list[str],
    Argument(
        metavar="[MEMBER=]KEY...",
        help="Engine keys or their first digits, one for each target. For engines that belong together, put each "
        "one's member first: encoder=KEY decoder=KEY.",
    ),
]
_Message = Annotated[str | None, Option("--message", "-m", help="Why the alias moves. Its history keeps this.")]


@app.command("set")
@with_flag_groups
def set_alias(
    *,
    name: _Name,
    keys: _Keys,
    if_match: _IfMatch = None,
    message: _Message = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Point an alias at these engines, in place of its present engines."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        alias = cache.set_alias(name, _expanded(cache, keys), expected=_expected(if_match), message=message)
    _print(alias, as_json=as_json)


@app.command()
@with_flag_groups
def promote(
    *,
    name: _Name,
    keys: _Keys,
    validation_data: Annotated[
        list[str],
        Option(
            metavar="[MEMBER=]FILE",
            help="Samples to compare on: a .npy or .npz file, or a zip or folder of such files or of images. Repeat "
            "it with MEMBER= for members that take other inputs.",
        ),
    ],
    min_cosine: Annotated[
        float | None, Option(help="The lowest cosine similarity allowed for each output. Default: 0.99.")
    ] = None,
    min_top1_agreement: Annotated[
        float | None, Option(help="The lowest share of samples whose top class must stay, from 0 to 1.")
    ] = None,
    preprocess: common.Recipe = None,
    if_match: _IfMatch = None,
    message: _Message = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
    plugin_dir: common.PluginDir = None,
) -> None:
    """Point an alias at these engines only if they take the same inputs and give nearly the same outputs.

    Each is compared with the engine that it replaces. Both graphs run on the CPU, with their precision simulated.
    """
    with reported_failures(as_json=as_json), ExitStack() as stack:
        cache = stack.enter_context(location.open(must_exist=True, plugin_dir=plugin_dir))
        wanted = _expanded(cache, keys)
        data = {member: stack.enter_context(data_file(it)) for member, it in _data(validation_data, wanted).items()}
        promotion = cache.promote_alias(
            name,
            wanted,
            data,
            min_cosine=min_cosine,
            min_top1_agreement=min_top1_agreement,
            preprocess=parse_recipe(preprocess),
            expected=_expected(if_match),
            message=message,
            progress=stack.enter_context(progress_display()),
        )
    assert promotion.alias is not None
    for comparison in promotion.comparisons:
        say(comparison.summary())
    print_warnings(promotion.alias.warnings)
    if as_json:
        print(promotion.model_dump_json(indent=2))
    else:
        _print_table([(promotion.alias.name, promotion.alias)])


@app.command()
@with_flag_groups
def show(*, name: _Name, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Show an alias's revision and engines."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        _print(cache.alias(name), as_json=as_json)


@app.command()
@with_flag_groups
def history(*, name: _Name, as_json: common.AsJson = False, location: CacheLocation) -> None:
    """Show every revision of an alias, newest first, even if the alias is deleted."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        _print(cache.alias(name, deleted=True), as_json=as_json, with_history=True)


@app.command("list")
@with_flag_groups
def list_aliases(
    *,
    deleted: Annotated[bool, Option("--deleted", help="List the deleted aliases too.")] = False,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """List all aliases."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        aliases = cache.list_aliases(deleted=deleted)
    if as_json:
        print(json.dumps({"items": [alias.model_dump(mode="json") for alias in aliases]}, indent=2))
    else:
        _print_table([(alias.name, alias) for alias in aliases])


@app.command()
@with_flag_groups
def rollback(
    *,
    name: _Name,
    to: Annotated[
        int | None, Option(min=1, max=10**18, help="The revision to go back to. Default: the previous one.")
    ] = None,
    if_match: _IfMatch = None,
    message: _Message = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Go back to the engines of an earlier revision. The rollback is itself a new revision."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        _print(cache.roll_back_alias(name, to, expected=_expected(if_match), message=message), as_json=as_json)


@app.command()
@with_flag_groups
def delete(
    *,
    name: _Name,
    if_match: _IfMatch = None,
    message: _Message = None,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Delete an alias. Its engines stay, and a rollback brings it back."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache:
        cache.delete_alias(name, expected=_expected(if_match), message=message)
    if as_json:
        print(json.dumps({"name": name.strip().lower(), "deleted": True}))


def _expanded(cache: "Cache", words: list[str]) -> "AliasKeys":
    if not any("=" in word for word in words):
        return [expand_key(cache, word) for word in words]
    members: dict[str, list[str]] = {}
    for word in words:
        member, has_member, keys = word.partition("=")
        if not has_member:
            raise InvalidOptionsError(f"{word!r:.100} has no member, but other keys do. Write each as MEMBER=KEY.")
        members.setdefault(member.strip().lower(), []).extend(expand_key(cache, key) for key in keys.split(","))
    return members


def _data(words: list[str], keys: "AliasKeys") -> dict[str, Path]:
    """The data by member, with "" for all others. A path may itself hold "=", so only a member's name is split off."""
    data: dict[str, Path] = {}
    for word in words:
        member, has_member, path = word.partition("=")
        if not (has_member and isinstance(keys, dict) and (member := member.strip().lower()) in keys):
            member, path = "", word
        if member in data:
            raise InvalidOptionsError("--validation-data is given twice for the same engines. Write MEMBER=FILE.")
        data[member] = Path(path)
    return data


def _expected(revision: int | None) -> "Expected":
    return "absent" if revision == 0 else revision


def _print(alias: "Alias", *, as_json: bool, with_history: bool = False) -> None:
    print_warnings(alias.warnings)
    if as_json:
        print(alias.model_dump_json(indent=2))
    else:
        _print_table([(alias.name, revision) for revision in [alias, *alias.history * with_history]])


def _print_table(revisions: list[tuple[str, "Revision"]]) -> None:
    rows = []
    for name, it in revisions:
        engines = [
            (
                f"{member}=" * bool(member) + engine.key[:12],
                engine.name or "",
                engine.precision or "",
                engine.describe(),
            )
            for member, own in it.by_member.items()
            for engine in own
        ]
        when = f"{it.updated_at.astimezone():%Y-%m-%d %H:%M}"
        for index, cells in enumerate(engines or [("damaged" if it.damaged else "deleted", "", "", "")]):
            rows.append([name, str(it.revision), when, *cells, it.actor or "", "" if index else it.message or ""])
    print_table(["ALIAS", "REVISION", "UPDATED", "KEY", "MODEL", "PRECISION", "TARGET", "BY", "MESSAGE"], rows)
