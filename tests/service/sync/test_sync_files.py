from pathlib import Path

import pytest

from tests.cache.keys.machines import classic
from tests.service.trtexec.commands import blocks
from trtcache.errors import InvalidOptionsError, TooLargeError, TrtcacheError
from trtcache_service.sync.lock import LockedEngine, NewerLockError, lock_text, read_lock
from trtcache_service.sync.matrix import read_matrix

(EXAMPLE,) = blocks("guides/sync.md", "toml")
MODEL = '[models.m]\npath = "m.onnx"\n'
LOCKED = LockedEngine(key="a" * 64, sha256="b" * 64, size=5, graph_hash="c" * 64, target=classic().own())
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-break spaces": lambda text: text.replace(" = ", "\xa0=\xa0").encode(),
    "spaces": lambda text: text.replace("\n", " \t\n\n  ").encode(),
}


@pytest.fixture
def matrix_of(tmp_path):
    def matrix_of(text):
        (path := tmp_path / "engines.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_matrix(path)

    return matrix_of


def test_the_matrix_multiplies_out(matrix_of, tmp_path):
    entries = matrix_of(EXAMPLE).entries
    assert [(it.name, it.options.precision, it.options.target.compute_capability) for it in entries] == [
        ("encoder/fp16/ampere", "fp16", ["8.0", "8.6"]),
        ("encoder/fp16/ada", "fp16", ["8.9"]),
        ("detector/fp16/ada", "fp16", ["8.9"]),
        ("detector/int8/ada", "int8", ["8.9"]),
    ]
    assert (Path(entries[3].model), entries[3].files) == (
        tmp_path / "models/detector.onnx",
        {"calibration_data": tmp_path / "data/samples.npy"},
    )
    assert [it.name for it in matrix_of(MODEL).entries] == ["m/fp32/default"]


def test_a_models_options_win_field_by_field_and_reach_the_precisions_that_use_them(matrix_of):
    shared = 'precisions = ["fp32", "int8"]\n[options]\nremainder = "fp16"\nbuilder = {tf32 = false, sparsity = true}\n'
    plain, low = matrix_of(f'{shared}{MODEL}calibration_table = "t"\noptions.Builder.Sparsity = false').entries
    assert low.options.builder.model_dump(exclude_defaults=True) == {"tf32": False}
    assert [(it.options.remainder, list(it.files)) for it in (plain, low)] == [
        ("fp32", []),
        ("fp16", ["calibration_table"]),
    ]


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_files_are_read_however_they_were_saved(matrix_of, tmp_path, saved):
    assert matrix_of(saved(EXAMPLE)) == matrix_of(EXAMPLE)
    lock = {"b/fp16/x": LOCKED, "a.1/int8/y": LOCKED}
    (tmp_path / "engines.lock").write_bytes(saved(lock_text(lock)))
    assert read_lock(tmp_path / "engines.lock") == lock


def test_other_spellings_give_the_same_matrix(matrix_of):
    typed = EXAMPLE.replace('["fp16"]', '"FP16"').replace("[models.", "[Models.").replace("path", "PATH")
    typed = (
        typed.replace('"8.9"', "8.9").replace('["ada"]', '"Ada"').replace('"data/samples.npy"', r"'data\samples.npy'")
    )
    assert matrix_of(typed) == matrix_of(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no model"),
        ("a = “b”", "line 1.*a = “b”.*straight quotes"),
        (b"\n# caf\xe9\n", "Line 2 .* not UTF-8"),
        ('precision = "fp16"\n' + MODEL, "nearest known name is 'precisions'"),
        ("precisions = []\n" + MODEL, "precisions: .* at least 1"),
        (MODEL + 'precisions = ["fp64"]', r"\[models.m\].*precisions\[0\]"),
        (MODEL + 'targets = ["ada"]', "no target 'ada', only default"),
        (MODEL + "options.precision = 'fp16'", "Give it in precisions"),
        (MODEL + "options.partition = true", "Leave partition out"),
        (MODEL + "options.builder.tf23 = true", "builder.tf32"),
        (MODEL + "[targets.a]\nversion = 10.10", r"\[targets.a\].*in quotes"),
        (MODEL + MODEL.replace(".m]", ".M]"), "case alone"),
        (MODEL.replace(".m]", '."../m"]'), "cannot name a file"),
        (MODEL.replace("m.onnx", r"models\new.onnx"), "path: "),
        ("[models.m]\npath = 2026-01-01T00:00:00\nx = " + "[" * 5000, "not valid TOML"),
        ('[[models]]\npath = "m.onnx"', "models: "),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_wrong_matrix_gets_its_cause(matrix_of, text, message):
    with pytest.raises(InvalidOptionsError, match=message):
        matrix_of(text)


def test_a_matrix_has_a_limit(matrix_of):
    with pytest.raises(TooLargeError, match="over 4096"):
        matrix_of("".join(f"[targets.t{n}]\n[models.m{n}]\npath = 'm'\n" for n in range(65)))


def test_the_lock_file_is_sorted():
    text = lock_text({"b/fp16/x": LOCKED, "a/fp16/x": LOCKED})
    assert text == lock_text({"a/fp16/x": LOCKED, "b/fp16/x": LOCKED})
    assert text.splitlines()[1:9] == [
        "version = 1",
        "",
        '[engines."a/fp16/x"]',
        f'key = "{"a" * 64}"',
        f'sha256 = "{"b" * 64}"',
        "size = 5",
        f'graph_hash = "{"c" * 64}"',
        'target = { backend = "tensorrt", version = "10.16.1.11", compute_capability = ["8.9"], '
        'platform = "linux-x86_64", gpu = "NVIDIA L4", sm_count = 58, cuda = 12 }',
    ]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("version = 1", "version = 2", NewerLockError),
        ("a/fp16/x", "../fp16/x", InvalidOptionsError),
        ("b" * 64, "b" * 63, InvalidOptionsError),
        ("size", "<<<<<<< HEAD\nsize", InvalidOptionsError),
    ],
)
def test_a_lock_file_that_cannot_be_trusted_is_refused(tmp_path, old, new, kind):
    (path := tmp_path / "engines.lock").write_text(lock_text({"a/fp16/x": LOCKED}).replace(old, new))
    with pytest.raises(TrtcacheError) as caught:
        read_lock(path)
    assert type(caught.value) is kind


def test_each_precision_has_its_own_default_remainder_and_limit(matrix_of):
    entries = matrix_of(
        f'precisions = ["int8", "fp8", "int4"]\n[options]\nquantization.block_size = 32\n{MODEL}'
    ).entries
    found = [
        (it.options.remainder, it.options.accuracy.min_cosine, it.options.quantization.block_size) for it in entries
    ]
    assert found == [("fp32", 0.99, 64), ("auto", 0.99, 64), ("auto", 0.95, 32)]
