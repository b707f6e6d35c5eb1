"""Recognises files that are often sent by mistake in place of an ONNX model."""

from trtcache.support.text import decode_text

_EXPORT = "Export the model to ONNX (torch.onnx.export, tf2onnx or optimum-cli) and send that."
_ENGINE = "a TensorRT engine. Send the ONNX model that it was built from."

_BY_PREFIX = (
    (
        (b"version https://git-lfs",),
        "a Git LFS pointer. Run `git lfs pull` to fetch the model that it stands for.",
    ),
    (
        (b"<!doctype", b"<html", b"<head", b"<?xml"),
        "an HTML or XML page. The download probably gave a web page or an error; fetch the raw file.",
    ),
    ((b"ftrt", b"vtrt", b"ptrt"), _ENGINE),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), f"a pickle, such as a PyTorch checkpoint. {_EXPORT}"),
    ((b"\x89hdf",), f"an HDF5 file, such as a Keras model. {_EXPORT}"),
    ((b"gguf",), f"a GGUF file. {_EXPORT}"),
    ((b"\x93numpy",), "a NumPy array. Calibration data goes in calibration_data, and the ONNX file in model."),
    ((b"\x1f\x8b",), "a gzip archive. Unpack it and send the .onnx file."),
    ((b"{",), "JSON text. Send the binary .onnx file."),
)


def describe_non_model(head: bytes) -> str | None:
    """Returns what kind of file starts with the bytes `head` and what to do about it, or None if it may be ONNX."""
    if not head:
        return "empty. Check that the export or the download finished."
    if head[4:10] == b'\0\0\0\0{"':  # Safetensors starts with an 8-byte length and a JSON header.
        return f"a safetensors file, which holds weights but no graph. {_EXPORT}"
    if head.startswith(b"\x08"):  # Every ONNX exporter writes the IR version field first.
        return None
    if head.startswith(b"PK\x03\x04"):
        if b"data.pkl" in head or b".data/" in head or b"/data/" in head:
            return f"a PyTorch checkpoint. {_EXPORT}"
        return "a zip archive, such as a PyTorch checkpoint. Unpack or export it, and send the .onnx file."
    if head[4:8] == b"TFL3":
        return f"a TensorFlow Lite model. {_EXPORT}"
    if head[4:8] == b"ORTM":
        return "an ONNX Runtime .ort file. Send the ONNX model that it was converted from."
    if head[2:6] == b'\0\0{"':  # Ultralytics puts a length and JSON metadata before the engine.
        return _ENGINE
    starts = head.lower(), decode_text(head, errors="ignore").lstrip().lower().encode(errors="ignore")
    return next((kind for prefixes, kind in _BY_PREFIX if any(it.startswith(prefixes) for it in starts)), None)
