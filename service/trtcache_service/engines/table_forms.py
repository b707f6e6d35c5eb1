"""A stored table in the form that a caller asks for."""

from typing import Literal

from trtcache.errors import InvalidOptionsError

TableForm = Literal["tensorrt", "json", "ort"]


def convert_table(text: bytes, form: TableForm, header: str | None) -> bytes:
    if form == "tensorrt" and header is None:
        return text
    if form != "tensorrt" and header is not None:
        raise InvalidOptionsError(f"The {form} form of a table has no header. Leave the header out, or the format.")
    from trtcache_calibration.tables.formats import write_table  # late, as it loads NumPy
    from trtcache_calibration.tables.text import parse_table

    stored = text.decode()
    return write_table(parse_table(stored), form, stored.partition("\n")[0] if header is None else header)
