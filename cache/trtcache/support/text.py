"""Decoding the text files that users write."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def format_size(size: int) -> str:
    """Write a number of bytes for people, such as 1.5 GB."""
    power = min((len(str(size)) - 1) // 3, 5)
    return f"{size / 1000**power:.1f} {'kMGTP'[power - 1]}B" if power else f"{size} B"


def format_shape(dims: list[int]) -> str:
    """Write a shape as 1x3x224x224. A negative size is dynamic, and is written as a question mark."""
    return "x".join("?" if size < 0 else str(size) for size in dims) or "scalar"


def format_layer_type(name: str) -> str:
    """The engine info has the type "None" for a layer with no typed tensors, such as one that computes shapes."""
    return "untyped" if name == "None" else name
