"""`trtcache plugin build` and `trtcache plugin check`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from trtcache.cli.output import reported_failures
from trtcache.client.files import check_output, write_output
from trtcache.errors import InvalidOptionsError, PluginError, listed
from trtcache.support.temporary import temporary_folder

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Compile and check plugins for custom operators.")

_Backend = Annotated[
    str | None,
    typer.Option(
        envvar="TRTCACHE_BACKEND", help="The TensorRT that the plugin is for. Default: tensorrt if installed."
    ),
]
_STYLES = {
    "dynamic": "a library that exports getCreators; it can be embedded",
    "static": "a library that registers itself as it loads",
    "python": "a Python plugin",
}


@app.command()
def build(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="C++ and CUDA source files.")],
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="PATH", help="The library to write. Default: lib<first source>.so."),
    ] = None,
    include_dir: Annotated[
        list[Path] | None,
        typer.Option("-I", "--include-dir", envvar="TRTCACHE_INCLUDE_DIRS", help="A folder to search for headers."),
    ] = None,
    library_dir: Annotated[
        list[Path] | None,
        typer.Option("-L", "--library-dir", envvar="TRTCACHE_LIBRARY_DIRS", help="A folder to search for libraries."),
    ] = None,
    library: Annotated[list[str] | None, typer.Option("-l", "--library", help="An extra library to link.")] = None,
    define: Annotated[
        list[str] | None, typer.Option("-D", "--define", help="A macro to define, as NAME or NAME=VALUE.")
    ] = None,
    compute_capability: Annotated[
        list[str] | None,
        typer.Option(help="A GPU generation to compile for, such as 8.9. Default: all that nvcc knows."),
    ] = None,
    cxx11_abi: Annotated[
        bool | None,
        typer.Option(envvar="TRTCACHE_CXX11_ABI", help="Use the C++11 ABI of libstdc++. Default: as TensorRT does."),
    ] = None,
    cxx: Annotated[str, typer.Option(envvar="TRTCACHE_CXX", help="The C++ compiler.")] = "g++",
    nvcc: Annotated[
        str | None,
        typer.Option(envvar="TRTCACHE_NVCC", help="The CUDA compiler. Default: nvcc in CUDA_HOME or on PATH."),
    ] = None,
    cxx_flags: Annotated[
        str, typer.Option(envvar="TRTCACHE_CXX_FLAGS", help="Extra flags for compiling and linking C++.")
    ] = "",
    nvcc_flags: Annotated[str, typer.Option(envvar="TRTCACHE_NVCC_FLAGS", help="Extra flags for nvcc.")] = "",
    backend: _Backend = None,
) -> None:
    """Compile a plugin library for the installed TensorRT, and print its path."""
    from trtcache_service.build.plugins.compiling import Toolchain, compile_plugin
    from trtcache_service.build.plugins.probe import probe

    with reported_failures(), temporary_folder() as folder:
        output = f"lib{sources[0].stem}.so" if output is None else output
        check_output(output, [source for source in sources if source.exists()])
        tools = Toolchain(
            cxx=cxx,
            nvcc=nvcc,
            include_dirs=include_dir or [],
            library_dirs=library_dir or [],
            libraries=library or [],
            defines=define or [],
            compute_capabilities=compute_capability or [],
            cxx11_abi=cxx11_abi,
            cxx_flags=_split_flags("--cxx-flags", cxx_flags),
            nvcc_flags=_split_flags("--nvcc-flags", nvcc_flags),
        )
        found = probe(_backend_name(backend), Path(folder), [])
        if found.library is None:
            raise PluginError(f"{found.release} has not loaded {found.release.library_name}. Install it again.")
        made = compile_plugin(sources, Path(folder), tools, found.release, found.library, _print_compiler_output)
        with made.open("rb") as content:
            write_output(content, output)
    print(output)


@app.command()
def check(
    plugin: Annotated[Path, typer.Argument(metavar="FILE", help="The plugin, as a .so or .py file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings, or the error, as JSON.")] = False,
    backend: _Backend = None,
) -> None:
    """Describe a plugin, and load it in a child process. The exit status is 1 if it cannot be used."""
    from trtcache_service.build.plugins.report import explain

    with reported_failures(as_json=as_json):
        report = explain(plugin, _backend_name(backend)).model_dump(mode="json")
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    with reported_failures():
        if report["problems"]:
            raise PluginError(" ".join(report["problems"]))


def _as_text(report: dict[str, Any]) -> str:
    from trtcache_service.build.plugins.operators import Operator

    kinds = [_STYLES[report["style"]]] if report["style"] else []
    rows = {
        "sha256": [report["sha256"]],
        "kind": kinds + ["an ONNX Runtime operator library"] * report["onnxruntime"],
        "operators": [str(Operator(**operator)) for operator in report["operators"]],
        "linked to": report["linked_to"],
        "tried with": [report["tried_with"]],
        "versions": [", ".join(report["versions"])] if report["versions"] else [],
        "libraries": [f"{name} => {path}" if path else name for name, path in report["libraries"].items()],
    }
    lines = (f"  {'' if n else label:<12}{value}" for label, values in rows.items() for n, value in enumerate(values))
    return "\n".join([report["name"], *lines])


def _backend_name(backend: str | None) -> str:
    from trtcache.node.library import default_backend
    from trtcache_service.build.plugins.installed import MODULES

    name = (backend or "").strip().lower()
    if name in ("", "auto"):
        return default_backend()
    if name not in MODULES:
        raise InvalidOptionsError(f"--backend or TRTCACHE_BACKEND is {backend!r}. Give one of {listed(MODULES)}.")
    return name


def _split_flags(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InvalidOptionsError(f"{flag} is {text!r}. {error}.") from None


def _print_compiler_output(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
