"""`trtcache pull`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtcache.cli.output import print_warnings, progress_display, reported_failures, say
from trtcache.client.files import check_output
from trtcache.errors import InvalidOptionsError, TargetUnavailableError, listed
from trtcache_service.build.host.probe import Probe
from trtcache_service.cli.connection import CacheLocation
from trtcache_service.cli.flags import common
from trtcache_service.cli.flags.groups import with_flag_groups

_HARDWARE = ("gpu", "compute_capability", "sm_count")


@dataclass(frozen=True)
class NodeFlags:
    backend: Annotated[str | None, Option(envvar="TRTCACHE_BACKEND", help="tensorrt or tensorrt-rtx.")] = None
    version: Annotated[str | None, Option("--target-version", "--version", help="Of the node's TensorRT.")] = None
    cuda: Annotated[int | None, Option(help="The major version of CUDA that its TensorRT was made for.")] = None
    platform: Annotated[str | None, Option(help="Such as linux-x86_64.")] = None
    compute_capability: Annotated[str | None, Option(help="Such as 8.9.")] = None
    gpu: Annotated[str | None, Option(help="The GPU's model, such as L4.")] = None
    sm_count: Annotated[int | None, Option(help="The GPU's multiprocessors.")] = None


@with_flag_groups
def pull(
    *,
    name: Annotated[str, Argument(metavar="ALIAS|KEY", help="An alias such as detector:prod, or a whole key.")],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: NAME-TAG.engine.")] = None,
    sha256: Annotated[str | None, Option(help="Fail unless the engine has exactly these bytes.")] = None,
    stated: NodeFlags,
    device: Annotated[int | None, Option(min=0, help="Which GPU, where the node has several kinds.")] = None,
    detect: Annotated[bool, Option(help="Find out from this machine what the flags leave open.")] = True,
    as_json: common.AsJson = False,
    location: CacheLocation,
) -> None:
    """Fetch the engine of an alias that loads on this node, or on the one that the flags describe."""
    from trtcache.aliases import Node, alias_name
    from trtcache.request import validate

    with reported_failures(as_json=as_json):
        name = alias_name(name)
        check_output(output := output or Path(f"{name.replace(':', '-')}.engine"), [])
        node = validate(Node, vars(stated)).model_dump(exclude_none=True)
        is_key, is_lean = re.fullmatch(r"[0-9a-f]{64}", name), False
        if is_key and node.keys() - {"backend"}:
            raise InvalidOptionsError("A key names one engine, whatever the node. Leave the node's flags out.")
        if detect and not is_key:
            node, is_lean = _complete(node, device)
        with location.open(must_exist=True) as cache, progress_display() as show:
            found = name if is_key else cache.resolve(name, **node)
            if is_lean and not isinstance(found, str):
                _check_lean(name, found.key_parts)
            record = cache.fetch(found, output, sha256=sha256, progress=show)
    assert record.engine is not None
    print_warnings(record.warnings)
    deciding = "gpu" if record.target.gpu else "compute_capability"
    if not is_key and deciding not in node:
        flag = f"--{deciding.replace('_', '-')}"
        print_warnings([f"The engine was not checked against the node's GPU, which is not known. Give {flag}."])
    say(f"Pulled {name}: {record.engine.size:,} bytes, {output}")
    print(record.model_dump_json(indent=2) if as_json else record.key)


def _complete(stated: dict[str, Any], device: int | None) -> tuple[dict[str, Any], bool]:
    """A flag about the GPU or TensorRT describes another one, of which nothing that is found here need be true."""
    has_hardware = any(name in stated for name in _HARDWARE)
    if has_hardware and {"backend", "version", "platform"} <= stated.keys():
        return stated, False
    with Probe("node", stated.get("backend", "")) as probe:
        here = json.loads(probe.answer())
    node = {name: here[name] for name in ("backend", "platform", *(() if "version" in stated else ("version", "cuda")))}
    if "version" in stated and "backend" not in stated:
        del node["backend"]  # the backends share no version, so it says which
    if not has_hardware:
        node |= _hardware(here["gpus"], device)
    node = {name: value for name, value in (node | stated).items() if value is not None}
    if "version" not in node:
        print_warnings(["No TensorRT was found here, so its version is not checked. Give --target-version."])
    return node, here["is_lean"] and "version" not in stated


def _hardware(gpus: list[dict[str, Any]], device: int | None) -> dict[str, Any]:
    chosen = [gpu for gpu in gpus if device in (None, gpu["index"])]
    kinds = {(gpu["name"], gpu["compute_capability"], gpu["sm_count"]) for gpu in chosen}
    if len(kinds) == 1:
        return dict(zip(_HARDWARE, kinds.pop(), strict=True))
    if not gpus and device is None:
        return {}
    found = listed(f"{gpu['index']} ({gpu['name']})" for gpu in gpus) or "none"
    raise InvalidOptionsError(f"The GPUs of this node are: {found}. Choose one with --device, or give --gpu.")


def _check_lean(name: str, key_parts: dict[str, Any]) -> None:
    if not key_parts["options"].get("builder", {}).get("version_compatible"):
        raise TargetUnavailableError(
            f"The node has only TensorRT's lean or dispatch runtime, and the engine of {name} was not built with "
            "--version-compatible, which those need. Build it so, or give --target-version if another runtime loads it."
        )
