"""`trtcache pull`, which the light install and the full install share."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from typer import Argument, Option

from trtcache.aliases import WHOLE, Node, alias_name, member_name
from trtcache.cli.output import AsJson, print_warnings, progress_display, reported_failures, say
from trtcache.client.checks import is_key, is_key_prefix
from trtcache.client.files import OnProgress, check_output
from trtcache.client.folders import Fetcher, write_resolved
from trtcache.errors import InvalidOptionsError, NotFoundError, UnavailableError, listed
from trtcache.node import detect
from trtcache.node.probe import Probe
from trtcache.record import Record
from trtcache.request import validate

PULL_HELP = """Fetch the engine of an alias that loads on this machine.

This machine's TensorRT and GPU are detected. Flags override them, or describe another machine.
"""

_OUTPUT_HELP = (
    "The file to write, or the folder for members or for a partitioned model. Default: NAME-TAG.engine, or NAME-TAG."
)
_HARDWARE = ("gpu", "compute_capability", "sm_count")


class EngineSource(Fetcher, Protocol):
    """A `Client`, or the full install's local cache."""

    def record(self, key: str) -> Record: ...

    def resolve(self, alias: str, *, member: str | None = None, **node: Any) -> Record: ...

    def resolve_members(self, alias: str, **node: Any) -> dict[str, Record]: ...

    def engines(self, **filters: Any) -> Iterator[Record]: ...
    def forget_revision(self, alias: str) -> None: ...


@dataclass(frozen=True)
class NodeFlags:
    """The fields of `Node`."""

    backend: Annotated[
        str | None, Option(envvar="TRTCACHE_BACKEND", help="The machine's TensorRT: tensorrt or tensorrt-rtx.")
    ] = None
    version: Annotated[
        str | None, Option("--target-version", "--version", help="The version of its TensorRT, such as 10.16.1.11.")
    ] = None
    cuda: Annotated[int | None, Option(help="The major version of CUDA that its TensorRT was made for.")] = None
    platform: Annotated[str | None, Option(help="Its operating system and CPU, such as linux-x86_64.")] = None
    compute_capability: Annotated[str | None, Option(help="Its GPU's compute capability, such as 8.9.")] = None
    gpu: Annotated[str | None, Option(help="Its GPU's model, such as L4.")] = None
    sm_count: Annotated[int | None, Option(help="The number of its GPU's streaming multiprocessors.")] = None


@dataclass(frozen=True, kw_only=True)
class PullFlags:
    name: Annotated[
        str, Argument(metavar="ALIAS|KEY", help="An alias such as detector:prod, or a key or its first digits.")
    ]
    output: Annotated[str | None, Option("--output", "-o", metavar="PATH", help=_OUTPUT_HELP)] = None
    member: Annotated[str | None, Option(help="Pull only this member of the alias.")] = None
    sha256: Annotated[str | None, Option(help="Fail unless the engine has this SHA-256.")] = None
    node: NodeFlags
    device: Annotated[int | None, Option(min=0, help="The number of the GPU to pull for, if the GPUs differ.")] = None
    detect: Annotated[bool, Option(help="Detect on this machine whatever the flags do not give.")] = True
    reset_revision: Annotated[
        bool, Option("--reset-revision", help="Accept an older signed revision than this node has verified before.")
    ] = False
    as_json: AsJson = False

    def output_or(self, default: str) -> str:
        return default if self.output is None else self.output


def run_pull(flags: PullFlags, connection: AbstractContextManager[EngineSource]) -> None:
    """`connection` is entered only after the flags have been checked."""
    with reported_failures(as_json=flags.as_json):
        name = alias_name(flags.name)
        stem = "-".join(filter(None, [name.replace(":", "-"), flags.member and member_name(flags.member)]))
        check_output(flags.output_or(f"{stem}.engine"), [], may_be_folder=True)
        node, is_lean = validate(Node, vars(flags.node)).model_dump(exclude_none=True), False
        if is_key(name) and (node.keys() - {"backend"} or flags.member):
            raise InvalidOptionsError("A key names one engine, whatever the node. Leave the node's flags out.")
        if flags.detect and not is_key(name):
            node, is_lean = _add_detected(node, flags.device)
        with connection as source, progress_display() as show:
            if flags.reset_revision:
                source.forget_revision(name)
            name = _with_full_key(source, name)
            if is_key(name):
                records, output = _pull_key(source, name, stem, flags, show)
            else:
                records = (
                    source.resolve_members(name, **node)
                    if flags.member is None
                    else {WHOLE: source.resolve(name, member=flags.member, **node)}
                )
                for found in records.values() if is_lean else ():
                    detect.check_lean_runtime(name, found.key_parts)
                records, output = _write(source, records, stem, flags, show)
    _report(name, records, output, node, as_json=flags.as_json)


def _pull_key(
    source: EngineSource, key: str, stem: str, flags: PullFlags, show: OnProgress
) -> tuple[dict[str, Record], str]:
    output = flags.output_or(f"{stem}.engine")
    try:  # Fetching by key comes first, since it can do without the server.
        return {WHOLE: source.fetch(key, output, sha256=flags.sha256, progress=show)}, output
    except InvalidOptionsError:
        if flags.sha256 or not (record := source.record(key)).parts or record.key != key:
            raise
    return _write(source, {WHOLE: record}, stem, flags, show)


def _write(
    source: EngineSource, records: dict[str, Record], stem: str, flags: PullFlags, show: OnProgress
) -> tuple[dict[str, Record], str]:
    if (whole := records.get(WHOLE)) and not whole.parts:
        check_output(output := flags.output_or(f"{stem}.engine"), [])
        return {WHOLE: source.fetch(whole, output, sha256=flags.sha256, progress=show)}, output
    if flags.sha256:
        raise InvalidOptionsError("--sha256 names one engine, and there are several. Leave it out, or give --member.")
    return write_resolved(source, records, output := flags.output_or(stem), show), output


def _report(name: str, records: dict[str, Record], output: str, node: dict[str, Any], *, as_json: bool) -> None:
    print_warnings(list(dict.fromkeys(warning for record in records.values() for warning in record.warnings)))
    first = next(iter(records.values()))
    deciding = "gpu" if first.target.gpu else "compute_capability"
    if not is_key(name) and deciding not in node:
        flag = f"--{deciding.replace('_', '-')}"
        print_warnings([f"The engine was not checked against the node's GPU, which is not known. Give {flag}."])
    if WHOLE in records:
        what = f"{first.engine.size:,} bytes" if first.engine else f"{len(first.parts or [])} parts"
        say(f"Pulled {name}: {what}, {output}")
        print(first.model_dump_json(indent=2) if as_json else first.key)
        return
    say(f"Pulled {name}: the members {listed(records)}, into {output}")
    if as_json:
        print(json.dumps({"members": {member: it.model_dump(mode="json") for member, it in records.items()}}, indent=2))
    else:
        print(*(f"{member}={record.key}" for member, record in records.items()), sep="\n")


def _with_full_key(source: EngineSource, name: str) -> str:
    """The key that begins with `name`, or else the name unchanged."""
    keys = []
    with suppress(UnavailableError):  # During an outage, a local copy may still serve an alias of this name.
        keys = [it.key for it in source.engines(q=name) if it.key.startswith(name)] if is_key_prefix(name) else []
    if len(keys) > 1:
        raise NotFoundError(f"{len(keys)} keys begin with {name}. Give more digits.")
    return keys[0] if keys else name


def _add_detected(stated: dict[str, Any], device: int | None) -> tuple[dict[str, Any], bool]:
    """Return the stated `Node` fields with the detected ones added, and whether the runtime is a lean one.

    A flag about the GPU may describe another GPU, so nothing detected about the GPU is then used. TensorRT is alike.
    """
    has_hardware = any(name in stated for name in _HARDWARE)
    if has_hardware and {"backend", "version", "platform"} <= stated.keys():
        return stated, False
    with Probe(detect.__name__, stated.get("backend", "")) as probe:
        here = json.loads(probe.answer())
    # A stated version also tells the backend, because the backends share no version numbers.
    wanted = ["platform"] if "version" in stated else ["platform", "backend", "version", "cuda"]
    node = {name: here.get(name) for name in wanted} | ({} if has_hardware else _choose_gpu(here["gpus"], device))
    node = {name: value for name, value in (node | stated).items() if value is not None}
    if "version" not in node:
        print_warnings(["No TensorRT was found here, so its version is not checked. Give --target-version."])
    return node, here.get("is_lean", False) and "version" not in stated


def _choose_gpu(gpus: list[dict[str, Any]], device: int | None) -> dict[str, Any]:
    chosen = [gpu for index, gpu in enumerate(gpus) if device in (None, index)]
    if chosen and all(gpu == chosen[0] for gpu in chosen):
        return chosen[0]
    if not gpus and device is None:
        return {}
    found = listed(f"{index} ({gpu['gpu']})" for index, gpu in enumerate(gpus)) or "none"
    raise InvalidOptionsError(f"The GPUs of this node are: {found}. Choose one with --device, or give --gpu.")
