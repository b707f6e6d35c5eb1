"""Builds real models with the `trtcache` command, and writes the table of docs/reference/tested-models.md.

    python benchmarks/export_models.py models
    python benchmarks/tested_models.py models [ROW...]

Only the named rows are built again. The others stay as the page has them.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "tested-models.md"
PIPER = "piper.onnx --partition --partition-min-nodes 20 --dim batch_size=1 --dim phonemes=3,64,512"
KOKORO = "kokoro.onnx --partition --partition-min-nodes 20 --dim sequence_length=3,64,512"

# Each row has the model's title, and the arguments of `trtcache build`.
ROWS = {
    "resnet50": ("ResNet-50", "resnet50.onnx --precision fp16 --dim batch=1,8,32"),
    "detr": (
        "DETR",
        "detr.onnx --precision fp16 --dim batch=1,1,4 --dim height=480,800,1344 --dim width=480,800,1344",
    ),
    "minilm": ("MiniLM", "minilm.onnx --precision fp16 --dim batch_size=1,8,32 --dim sequence_length=1,128,512"),
    "whisper-encoder": ("Whisper's encoder", "whisper-encoder.onnx --precision fp16 --dim batch=1,1,8"),
    "whisper-decoder": (
        "Whisper's decoder",
        "whisper-decoder.onnx --precision fp16 --dim batch=1,1,8 --dim sequence=1,32,448",
    ),
    "smollm2": (
        "SmolLM2",
        "smollm2.onnx --precision fp16 --dim batch=1,1,4 --dim sequence=1,1,512 --dim past=0,256,1536 "
        "--input-format 'past_key_values.*=fp16' --output-format 'present.*=fp16'",
    ),
    "piper": ("Piper", PIPER),
    "piper-frames": ("Piper, with a range of frames", f"{PIPER} --dim '/Range_output_0[0]=1,300,2600'"),
    "kokoro": ("Kokoro", KOKORO),
    "kokoro-frames": ("Kokoro, with a range of frames", f"{KOKORO} --dim '/encoder/Range_output_0[0]=8,200,1600'"),
}


def trtcache(arguments, folder, cache):
    command = [str(Path(sys.executable).with_name("trtcache")), *arguments, "--cache-dir", cache, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout)


def result(arguments, folder):
    """Builds in an empty cache, and describes what came of it."""
    with tempfile.TemporaryDirectory() as cache:
        record = trtcache(["build", *shlex.split(arguments)], folder, cache)
        if "code" in record:
            print(record["detail"], file=sys.stderr)
            return f"Fails with `{record['code']}`"
        if not (parts := record["parts"]):
            layers = len(trtcache(["info", record["key"]], folder, cache)["info"]["Layers"])
            return f"One engine of {record['engine']['size'] / 1e6:.0f} MB, with {layers} layers"
    engines = [part for part in parts if part["kind"] == "engine"]
    share = sum(part["weight_bytes"] for part in engines) / sum(part["weight_bytes"] for part in parts)
    return f"{len(parts)} parts, {len(parts) - len(engines)} of them ONNX, with {share:.1%} of the weights in engines"


def main(folder, names):
    for name in names or ROWS:
        title, arguments = ROWS[name]
        print(row := f"| {title} | `trtcache build {arguments}` | {result(arguments, folder)} |", flush=True)
        before, table, after = re.split(r"(?<=\| Result \|\n\|---\|---\|---\|\n)((?:\|.*\n)*)", PAGE.read_text())
        rows = {line.split(" | ")[0].removeprefix("| "): line for line in table.splitlines()} | {title: row}
        PAGE.write_text(before + "".join(f"{rows[it]}\n" for it, _ in ROWS.values() if it in rows) + after)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
