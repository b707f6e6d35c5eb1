"""Queries this process's dynamic loader for loaded libraries, and adds alias names for them."""

import ctypes
import os
import struct
from pathlib import Path

_RTLD_DI_LINKMAP = 2
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _READ_WRITE = 3, 1, 2, 0x6474E551, 6
_DT_NULL, _DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 0, 1, 4, 5, 6, 10, 11, 14
_HEADER, _SEGMENT, _TAG = struct.Struct("=16sHHIQQQIHHHHHH"), struct.Struct("=IIQQQQQQ"), struct.Struct("=qQ")
_SYMBOL_BYTES = 24


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def loaded_path(name: str) -> Path | None:
    """Returns the path of the already loaded library called `name`, or None. It never loads a library."""
    try:
        library = ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return None
    link_map = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map.contents.name))


def add_alias(alias: str, name: str) -> None:
    """Makes dlopen(alias) give the symbols of the already loaded library `name`.

    A symbolic link would not work, because the loader reads LD_LIBRARY_PATH only at process start. Instead this loads
    an empty library whose SONAME is `alias` and which depends on `name`. The loader checks loaded SONAMEs before it
    searches the disk, and dlsym searches a library's dependencies.
    """
    if loaded_path(alias) is None:
        # The descriptor stays open, because the loader identifies the library by its /proc/self/fd path.
        descriptor = os.memfd_create("alias")
        os.write(descriptor, _empty_library(alias, name))
        ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _empty_library(soname: str, needed: str) -> bytes:
    """Returns the bytes of a 64-bit ELF shared library that has only a SONAME and one dependency."""
    with Path("/proc/self/exe").open("rb") as program:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(program.read(_HEADER.size))
    strings = f"\0{soname}\0{needed}\0".encode()
    empty_hash = struct.pack("=4I", 1, 1, 0, 0)
    tags_at, tags_size = _HEADER.size + 3 * _SEGMENT.size, 8 * _TAG.size
    symbols_at = tags_at + tags_size
    hash_at = symbols_at + _SYMBOL_BYTES
    strings_at = hash_at + len(empty_hash)
    size = strings_at + len(strings)
    segments = [
        (_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, os.sysconf("SC_PAGE_SIZE")),
        (_PT_DYNAMIC, _READ_WRITE, tags_at, tags_at, tags_at, tags_size, tags_size, 8),
        # Without this segment, the loader makes every stack executable.
        (_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
    ]
    tags = {
        _DT_SONAME: 1,
        _DT_NEEDED: len(soname) + 2,
        _DT_HASH: hash_at,
        _DT_STRTAB: strings_at,
        _DT_STRSZ: len(strings),
        _DT_SYMTAB: symbols_at,
        _DT_SYMENT: _SYMBOL_BYTES,
        _DT_NULL: 0,
    }
    sizes = (_HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _ET_DYN, machine, version, 0, _HEADER.size, 0, flags, *sizes),
            *(_SEGMENT.pack(*segment) for segment in segments),
            *(_TAG.pack(*tag) for tag in tags.items()),
            bytes(_SYMBOL_BYTES),
            empty_hash,
            strings,
        ]
    )
