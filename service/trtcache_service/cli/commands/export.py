"""`trtcache export`."""

import json
import tarfile
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from trtcache.cli.flag_groups import with_flag_groups
from trtcache.cli.output import print_warnings, progress_display, reported_failures
from trtcache.client.files import check_output, is_folder, write_output
from trtcache.errors import InvalidOptionsError
from trtcache_service.cli.alias_flags import AliasFlags
from trtcache_service.cli.connection import CacheLocation, key_or_alias
from trtcache_service.cli.flags import common

_OUTPUT_HELP = "A .tar to write, or a folder to unpack into. Default: NAME-FORMAT.tar."


@with_flag_groups
def export(
    *,
    key: Annotated[str, Argument(metavar="KEY|ALIAS", help="A key or its first digits, or an alias.")],
    format: Annotated[
        Literal["triton", "ort", "oci"],
        Option(case_sensitive=False, help="triton (classic TensorRT only), ort for ONNX Runtime, or oci for `import`."),
    ],
    output: Annotated[str | None, Option("--output", "-o", metavar="PATH", help=_OUTPUT_HELP)] = None,
    name: Annotated[str, Option(help="The model's name in the export.")] = "model",
    batching: Annotated[bool, Option(help="Tell Triton that the first axis is the batch.")] = True,
    alias: AliasFlags,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Pack an engine as a Triton model, an ONNX Runtime EPContext model or an OCI archive, and print its path."""
    with reported_failures(as_json=as_json), location.open(must_exist=True) as cache, progress_display() as show:
        path = Path(output := f"{Path(name).name}-{format}.tar" if output is None else output)
        is_archive = format == "oci"  # It is imported as one file, so it is never unpacked.
        if is_archive and any(vars(alias).values()):
            raise InvalidOptionsError(
                "An archive holds all the engines of an alias, as one signature covers them. Leave out the flags that "
                "choose an engine, or give that engine's key."
            )
        is_tar = is_archive or (not is_folder(output) and (path.exists() or path.suffix.lower() == ".tar"))
        check_output(output, [], may_be_folder=not is_archive)
        key = key_or_alias(cache, key) if is_archive else alias.key_of(cache, key)
        how = dict[str, Any](name=name, batching=batching, progress=show)
        if is_tar:
            cache.export(key, path, format, **how)
            files = [path]
            _print_notes(path)
        else:
            nearest = next(it for it in (path, *path.resolve().parents) if it.exists())
            with tempfile.TemporaryDirectory(prefix=".trtcache-", dir=nearest) as scratch:
                cache.export(key, tar := Path(scratch, "export.tar"), format, **how)
                files = _unpack(tar, path)
                _print_notes(tar)
    print(json.dumps({"key": key, "format": format, "files": list(map(str, files))}, indent=2) if as_json else path)


def _print_notes(path: Path) -> None:
    if path.is_file():  # A pipe cannot be read back.
        with tarfile.open(path, "r:") as tar:
            for notes in filter(None, (tar.extractfile(it) for it in tar if it.name.endswith("_ctx.txt"))):
                print_warnings(notes.read().decode().splitlines())


def _unpack(path: Path, folder: Path) -> list[Path]:
    """Write the engine first, so that a Triton server watching the folder never sees a config with no engine."""
    written = []
    with tarfile.open(path, "r:") as tar:
        for member in reversed([it for it in tar if it.isfile()]):
            if Path(member.name).is_absolute() or ".." in Path(member.name).parts:
                raise InvalidOptionsError(f"The export has {member.name!r:.200}, outside the folder. Ask again.")
            content: Any = tar.extractfile(member)
            write_output(content, folder / member.name)
            written.append(folder / member.name)
    return written
