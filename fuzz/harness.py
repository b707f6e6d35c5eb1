"""Runs a fuzz target under atheris. Install atheris, then run: python fuzz/<name>.py -max_total_time=60

An input that crashes, hangs or takes too much memory is saved in the system's temporary folder, and its path is
printed. Pass that path instead of the flags to reproduce the failure. Pass a folder to keep the corpus between runs.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parents[1]))  # The seed inputs are made by helpers in tests/.

_scratch = tempfile.TemporaryDirectory(prefix="trtcache-fuzz-")
SCRATCH = Path(_scratch.name)


def instrumented(*packages):
    return atheris.instrument_imports(include=list(packages))


def fuzz(target, seeds, *, words=(), mutator=None):
    """Runs `target` under libFuzzer. `seeds` is the initial corpus, and `words` is the mutation dictionary."""
    corpus = SCRATCH / "seeds"
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    flags = ["-timeout=5", "-rss_limit_mb=2048", "-max_len=16384", "-print_final_stats=1"]
    flags.append(f"-artifact_prefix={tempfile.gettempdir()}/trtcache-")
    if words:
        lines = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
        (SCRATCH / "words").write_text("".join(f'"{line}"\n' for line in lines))
        flags.append(f"-dict={SCRATCH / 'words'}")
    replays = any(Path(argument).is_file() for argument in sys.argv[1:])
    warnings.simplefilter("ignore")
    arguments = [sys.argv[0], *flags, *sys.argv[1:], *([] if replays else [str(corpus)])]
    atheris.Setup(arguments, target, **({"custom_mutator": mutator} if mutator else {}))
    atheris.Fuzz()
