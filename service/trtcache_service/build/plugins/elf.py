"""Reads a shared library's ELF metadata without loading it, since loading a truncated library raises SIGBUS."""

import functools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection
from elftools.elf.segments import Segment

from trtcache.errors import PluginError

_OTHER_FORMATS = {
    b"MZ": "a Windows library",
    b"\xcf\xfa\xed\xfe": "a macOS library",
    b"!<arch>": "a static archive",
    b"version https://git-lfs": "a Git LFS pointer",
}
_OTHER_TYPES = {"ET_REL": "an object file", "ET_EXEC": "a program"}
_DF_1_PIE = 0x8000000
_VER_FLG_WEAK = 2
_MAX_VERSIONS = 1000  # A corrupt count could otherwise make the reader loop almost forever.
# Unpacks the name offset and section index of an Elf64_Sym. Section 0 means that the symbol is undefined.
_SYMBOL = struct.Struct("=I2xH16x")
_COMPILE_AGAIN = "Compile it on this machine, as with `trtcache plugin build`."


@dataclass(frozen=True)
class Library:
    """The dependencies, search paths, symbol versions and symbols of an ELF shared library."""

    needed: tuple[str, ...]
    rpath: tuple[str, ...]
    runpath: tuple[str, ...]
    needed_versions: dict[str, list[str]]  # symbol versions by dependency, such as GLIBC_2.34
    defined_versions: frozenset[str]
    exports: frozenset[str]
    imports: frozenset[str]


def read_library(path: Path) -> Library:
    try:
        with path.open("rb") as file:
            return parse_library(file, path.name)
    except OSError as error:
        raise PluginError(f"{path.name!r} cannot be read: {error.strerror}.") from error


def parse_library(file: BinaryIO, name: str) -> Library:
    """Reads an ELF file's dynamic-linking data. Raises unless it is a complete shared library for this machine."""
    file.seek(0)
    start = file.read(64)
    if not start.startswith(b"\x7fELF"):
        known = (kind for magic, kind in _OTHER_FORMATS.items() if start.startswith(magic))
        kind = next(known, "not an ELF file" if start else "empty")
        raise PluginError(f"{name!r} is not a shared library: it is {kind}. {_COMPILE_AGAIN}")
    try:
        elf = ELFFile(file)
        _check_header(elf, name)
        return _describe(elf, _whole_segments(elf, name), name)
    except PluginError:
        raise
    except Exception as error:  # On a damaged file, pyelftools can raise almost any exception.
        raise PluginError(f"{name!r} is truncated or damaged ({error!s:.100}). Copy it again.") from error


@functools.cache
def program_rpath() -> list[str]:
    """Returns the RPATH of the Python executable, which applies to every library that it loads. Conda sets one."""
    with Path("/proc/self/exe").open("rb") as program:
        segments = [each for each in ELFFile(program).iter_segments() if isinstance(each, DynamicSegment)]
        tags = [tag for segment in segments for tag in segment.iter_tags("DT_RPATH")]
        return [folder for tag in tags for folder in vars(tag)["rpath"].split(":")]


def _architecture(elf: ELFFile) -> str:
    return f"{elf.elfclass}-bit {'' if elf.little_endian else 'big-endian '}{elf.get_machine_arch()}"


@functools.cache
def _own_architecture() -> str:
    with Path("/proc/self/exe").open("rb") as program:
        return _architecture(ELFFile(program))


def _check_header(elf: ELFFile, name: str) -> None:
    if _architecture(elf) != _own_architecture():
        raise PluginError(
            f"{name!r} is for the architecture {_architecture(elf)}, and this machine is {_own_architecture()}. "
            f"{_COMPILE_AGAIN}",
            architecture=_architecture(elf),
        )
    if elf["e_type"] != "ET_DYN":
        kind = _OTHER_TYPES.get(elf["e_type"], "another kind of ELF file")
        raise PluginError(f"{name!r} is not a shared library: it is {kind}. Link it with -shared.")


def _whole_segments(elf: ELFFile, name: str) -> list[Segment]:
    """Returns the ELF file's segments, and raises if the file is shorter than its headers say."""
    size, end = elf.stream.seek(0, os.SEEK_END), elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"]
    segments = list(elf.iter_segments()) if end <= size else []
    end = max([end, *(segment["p_offset"] + segment["p_filesz"] for segment in segments)])
    if end > size:
        raise PluginError(f"{name!r} is truncated: it has {size} bytes of at least {end}. Copy it again.")
    return segments


def _describe(elf: ELFFile, segments: list[Segment], name: str) -> Library:
    dynamic = next((segment for segment in segments if isinstance(segment, DynamicSegment)), None)
    if dynamic is None:
        raise ValueError("it has no dynamic section")
    tags: dict[str, list[int]] = {}
    for tag in dynamic.iter_tags():
        tags.setdefault(tag["d_tag"], []).append(tag["d_val"])
    if tags.get("DT_FLAGS_1", [0])[0] & _DF_1_PIE:
        raise PluginError(f"{name!r} is not a shared library: it is a program. Link it with -shared.")
    sections = {section["sh_type"]: section for section in elf.iter_sections()}
    strings = _table(elf, segments, tags["DT_STRTAB"][0], tags["DT_STRSZ"][0])

    def text(offset: int) -> str:
        return strings[offset : strings.index(0, offset)].decode(errors="replace")

    def folders(tag: str) -> tuple[str, ...]:
        return tuple(folder for offset in tags.get(tag, []) for folder in text(offset).split(":"))

    # Prefer the section's size, because the hash table undercounts symbols in a library that exports none.
    size = sections["SHT_DYNSYM"]["sh_size"] if "SHT_DYNSYM" in sections else dynamic.num_symbols() * _SYMBOL.size
    # pyelftools' own symbol iterator would take seconds on a large C++ library.
    symbols = list(_SYMBOL.iter_unpack(_table(elf, segments, tags["DT_SYMTAB"][0], size)))
    return Library(
        needed=tuple(map(text, tags.get("DT_NEEDED", []))),
        rpath=() if "DT_RUNPATH" in tags else folders("DT_RPATH"),
        runpath=folders("DT_RUNPATH"),
        needed_versions=dict(_needed_versions(sections.get("SHT_GNU_verneed"))),
        defined_versions=frozenset(_defined_versions(sections.get("SHT_GNU_verdef"))),
        exports=frozenset(text(offset) for offset, section in symbols if section),
        imports=frozenset(text(offset) for offset, section in symbols if not section),
    )


def _table(elf: ELFFile, segments: list[Segment], address: int, size: int) -> bytes:
    """Reads `size` bytes at a virtual address, from the loadable segment that contains them."""
    for segment in segments:
        if segment["p_type"] == "PT_LOAD" and 0 <= address - segment["p_vaddr"] <= segment["p_filesz"] - size:
            elf.stream.seek(segment["p_offset"] + address - segment["p_vaddr"])
            return bytes(elf.stream.read(size))
    raise ValueError("a table lies outside its segments")


def _needed_versions(section: object) -> Iterator[tuple[str, list[str]]]:
    if isinstance(section, GNUVerNeedSection):
        for library, versions in islice(section.iter_versions(), _MAX_VERSIONS):
            required = (each for each in islice(versions, _MAX_VERSIONS) if not each["vna_flags"] & _VER_FLG_WEAK)
            yield str(library.name), [version.name for version in required]


def _defined_versions(section: object) -> Iterator[str]:
    if isinstance(section, GNUVerDefSection):
        for _, names in islice(section.iter_versions(), _MAX_VERSIONS):
            yield next(names).name
