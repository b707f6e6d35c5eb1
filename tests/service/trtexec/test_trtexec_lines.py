"""A line against the options that a person would write for it, by key, with no build."""

import re
import shlex

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.cache.keys.machines import ORIN, classic
from tests.support import models
from trtcache.errors import InvalidOptionsError, NotFoundError, PluginError, TrtcacheError
from trtcache.keys.resolve import resolve_build
from trtcache.request import BuildRequest, read_options
from trtcache_service.build.model.load import load_model
from trtcache_service.cli.commands.trtexec import with_trtexec_as_a_command
from trtcache_service.trtexec.flags import FLAGS
from trtcache_service.trtexec.line import Line
from trtcache_service.trtexec.model import ModelFacts
from trtcache_service.trtexec.options import in_trtexec_terms, translate
from trtcache_service.trtexec.plugins import set_plugins

TARGET = classic(ORIN, version="11.4.1.2")  # it takes every option
OBEY = "--precisionConstraints=obey"
SHAPES = "--shapes=*:2x32"
FIXED = {"profiles": [{"in:0": [2, 32], "b,c": [2, 32]}]}
PROFILE = {"min": [1, 32], "opt": [4, 32], "max": [8, 32]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    nodes = [
        helper.make_node("Add", ["in:0", "b,c"], ["s"], name="add"),
        helper.make_node("MatMul", ["s", "w1"], ["h"], name="/head/fc[1]"),
        helper.make_node("MatMul", ["h", "w2"], ["y"], name="/head/fc[2]"),
        helper.make_node("Relu", ["y"], ["z"], name="relu"),
        helper.make_node("Neg", ["y"], ["unused"], name="dead"),
    ]
    inputs, outputs = ([models.tensor(name, ["n", 32]) for name in names] for names in (["in:0", "b,c"], "yz"))
    model = models.model(nodes, inputs, outputs, [models.weight("w1", 32, 32), models.weight("w2", 32, 32)])
    (folder / "model.onnx").write_bytes(models.as_bytes(model))
    (folder / "calib.cache").write_text("TRT-8601-EntropyCalibration2\ns: 3c010204\nh: 3d010204\n")
    return folder


@pytest.fixture
def read(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def read(text, model="model.onnx"):
        line = Line(shlex.split(text))
        table = translate(line, ModelFacts(model))
        return line, table

    return read


@pytest.fixture
def key_of(folder):
    def key_of(options, table):
        files = {"model": folder / "model.onnx"} | ({"calibration_table": folder / table} if table else {})
        digests = {part: models.digest(path.read_bytes()) for part, path in files.items()}
        request = BuildRequest(**digests, options=options)
        loaded = load_model(request, {digests[part]: path for part, path in files.items()}, folder)
        return resolve_build(request, loaded.summary, TARGET, loaded.selection).key

    return key_of


def both(**bounds):
    return {"in:0": bounds, "b,c": bounds}


@pytest.mark.parametrize(
    ("flags", "profiles"),
    [
        ("--minShapes=*:1x32 --optShapes=*:4x32 --maxShapes=*:8x32 --shapes=*:2x32", [both(**PROFILE)]),
        ("""--optShapes="'in:0':4x32,'b,c':4X32" """, [both(min=[4, 32], max=[4, 32])]),
        ("--minShapes=*:1x32 --maxShapes=*:8x32", [both(min=[1, 32], opt=[8, 32], max=[8, 32])]),
        ("--minShapes=*:1x32 --optShapes=*:4x32", [both(min=[1, 32], opt=[4, 32], max=[4, 32])]),
        ("--optShapes=*:4x32 --maxShapes=*:8x32", [both(min=[4, 32], opt=[4, 32], max=[8, 32])]),
        (
            "--minShapes=in:0:1x32 --maxShapes=in:0:8x32 --shapes=*:8x32",
            [{"in:0": PROFILE | {"opt": None}, "b,c": [8, 32]}],
        ),
        (
            "--minShapes=*:1x32,in*:2x32 --maxShapes=*:8x32",
            [{"in:0": {"min": [2, 32], "max": [8, 32]}, "b,c": PROFILE | {"opt": None}}],
        ),
        (
            "--profile=1 --optShapes=*:9x32 --profile=0 --minShapes=*:1x32 --optShapes=*:4x32 --maxShapes=*:8x32",
            [both(**PROFILE), both(min=[9, 32], max=[9, 32])],
        ),
    ],
)
def test_shapes_give_the_key_of_the_equal_profiles(read, key_of, flags, profiles):
    line, _ = read(flags)
    assert key_of(read_options(None, line.options), None) == key_of({"profiles": profiles}, None)


INT8 = {"precision": "int8"}
HALF = {"precision": "fp16"}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--fp16", HALF),
        ("--bf16", {"precision": "bf16"}),
        ("--bf16 --fp16", HALF),
        ("--int8 --calib=calib.cache", INT8),
        ("--fp16 --int8 --calib=calib.cache", INT8 | {"remainder": "fp16"}),
        ("--best --calib calib.cache", INT8 | {"remainder": "fp16"}),
        ("--fp16 --calib=absent", HALF),
        ("--stronglyTyped --fp16", {}),
        (
            "--fp16 --precisionConstraints=obey --layerPrecisions=/head/fc[1]:fp32",
            HALF | {"keep_float": ["/head/fc[1]"]},
        ),
        (f"--fp16 {OBEY} --layerPrecisions=*:fp16,/head/*:FP32,dead:fp32", HALF | {"keep_float": ["/head/*"]}),
        (f"--fp16 {OBEY} --layerPrecisions=*[2]:fp32", HALF | {"keep_float": ["/head/fc[2]"]}),
        (f"--fp16 {OBEY} --layerPrecisions=*:fp32,/head/*:fp16", HALF | {"keep_float": ["add", "relu"]}),
        (
            f"--fp16 {OBEY} --layerOutputTypes=relu:fp32 --layerPrecisions=add:fp32",
            HALF | {"keep_float": ["add", "relu"]},
        ),
        ("--fp16 --precisionConstraints=none --layerPrecisions=add:fp32", HALF),
        (f"--int8 --calib=calib.cache {OBEY} --layerOutputTypes=*:fp32", INT8),
        (
            "--best --calib=calib.cache --precisionConstraints=prefer --layerPrecisions=*1]:fp16,nothing:fp32",
            INT8 | {"remainder": "fp16", "keep_float": ["/head/fc[1]"]},
        ),
        (f"{OBEY} --layerPrecisions=add:fp32", {}),
        ("--fp16 --precisionConstraints=prefer --layerPrecisions=*:fp32", {}),
        (f"--best --calib=calib.cache {OBEY} --layerPrecisions=*:fp32", {}),
        (f"--fp16 {OBEY} --layerOutputTypes=*:fp32", {}),
        (f"--fp16 {OBEY} --layerPrecisions=add:fp32,/head/*:fp32,relu:fp32", {}),
        (f"--best {OBEY} --layerPrecisions=*:fp16,add:fp32", HALF | {"keep_float": ["add"]}),
        (f"--fp16 --bf16 {OBEY} --layerPrecisions=*:bf16", {"precision": "bf16"}),
        ("--precisionConstraints=prefer --layerPrecisions=*:fp16", {}),
        ("--onnx=model.onnx --output=y,z --deploy=net.prototxt --uffNHWC", {}),
        ("--maxBatch=16 --buildDLAStandalone --layerDeviceTypes=add:GPU --atol=0.1", {}),
        ("--noTF32 --sparsity=enable", {"builder": {"tf32": False, "sparsity": True}}),
        ("--builderOptimizationLevel=5", {"builder": {"optimization_level": 5}}),
        *(
            (flag, {"builder": {"workspace_mib": 4096}})
            for flag in (
                "--workspace=4096",
                *(
                    f"--workspace=1 --memPoolSize=workspace:{size}"
                    for size in ("4096", "4G", "4194304k", "4096MiB", "4096.0M")
                ),
                "--memPoolSize=workspace:4294967297B",
            )
        ),
        ("--inputIOFormats=fp16:chw", {"builder": {"input_formats": "fp16"}}),
        ("--inputIOFormats=fp32:chw,fp16:hwc8+chw2", {"builder": {"input_formats": {"b,c": "fp16:hwc8"}}}),
        ("--outputIOFormats=fp16:chw", {"builder": {"output_formats": "fp16"}}),
        ("--outputIOFormats=chw,fp16:chw", {"builder": {"output_formats": {"z": "fp16"}}}),
        ("--useDLACore=1 --allowGPUFallback", {"builder": {"dla_core": 1, "gpu_fallback": True}}),
        ("--versionCompatible --refit", {"builder": {"version_compatible": True, "refit": True}}),
        ("--stripWeights --allowWeightStreaming", {"builder": {"strip_weights": True, "weight_streaming": True}}),
        *(
            (flags, {"builder": {"version_compatible": True}})
            for flags in ("--versionCompatible --useRuntime=lean", "--useRuntime=dispatch")
        ),
        ("--vc --excludeLeanRuntime", {"builder": {"version_compatible": True, "exclude_lean_runtime": True}}),
        ("--excludeLeanRuntime --useRuntime=full", {}),
        (
            "--memPoolSize=workspace:4096,tacticSharedMem:0.046",
            {"builder": {"workspace_mib": 4096, "tactic_shared_memory": 48234}},
        ),
        ("--memPoolSize=tacticSharedMem:48K", {"builder": {"tactic_shared_memory": 48 << 10}}),
        ("--stripAllWeights", {"builder": {"strip_weights": True, "refit": True}}),
        ("--hardwareCompatibilityLevel=Ampere+", {"target": {"hardware_compatibility": "ampere_plus"}}),
        (
            "--hardwareCompatibilityLevel=sameComputeCapability",
            {"target": {"hardware_compatibility": "same_compute_capability"}},
        ),
        (
            "--runtimePlatform=WindowsAMD64 --vc --excludeLeanRuntime",
            {"target": {"platform": "windows-x86_64"}, "builder": {"version_compatible": True}},
        ),
        ("--explicitBatch --buildOnly --skipInference --timingCacheFile=t --profilingVerbosity=none --warmup=5", {}),
        ("--useDLACore=-1 --builderOptimizationLevel=-1 --sparsity=disable --runtimePlatform=SameAsBuild", {}),
        ("--tacticSources=-CUBLAS,-cuDNN --preview=+fasterDynamicShapes0805 --maxAuxStreams=-1 --calib= ''", {}),
        ("'--fp16\r' --FP16", HALF),
        (f"--fp16 {OBEY} --layerPrecisions=add:fp32,gone:fp32", HALF | {"keep_float": ["add"]}),
        (f"--int8 --calib=calib.cache {OBEY} --layerPrecisions=*1]:fp16", INT8 | {"keep_float": ["/head/fc[1]"]}),
        ("--int8 --bf16 --calib=calib.cache", INT8),
        ("--maxAuxStreams=0 --directIO", {"builder": {"max_aux_streams": 0, "direct_io": True}}),
        ("--tacticSources=-cublasLt,+CUBLAS,-JIT_CONVOLUTIONS", {"builder": {"tactic_sources": "-jit_convolutions"}}),
        ("--maxTactics=4 --tilingOptimizationLevel=2", {"builder": {"max_tactics": 4, "tiling_optimization_level": 2}}),
        ("--preview=+aliasedPluginIO1003,-fasterDynamicShapes0805", {"builder": {"aliased_plugin_io": True}}),
        ("--fp32 --heuristic --useGpu --maxBatch=1 --memPoolSize=dlaSRAM:1 --tilingOptimizationLevel=0", {}),
    ],
)
def test_flags_give_the_key_of_the_equal_options(read, key_of, flags, options):
    line, table = read(f"{SHAPES} {flags}")
    key = key_of(read_options(None, line.options), table)
    assert key == key_of(FIXED | options, "calib.cache")
    assert (key == key_of(FIXED, None)) == (not options)


def test_every_flag_is_ignored_with_a_note_or_refused_by_name(read):
    for flag in FLAGS.values():
        word = f"{flag.name}=7" if flag.takes_value else flag.name
        if flag.handling == "ignored":
            line, _ = read(word)
            assert (line.options, line.notes) == ({}, [f"{flag.name} ignored: {flag.reason}."])
        elif flag.handling == "refused":
            with pytest.raises(InvalidOptionsError, match=f"^{flag.name} cannot be honoured"):
                read(f"{word} --useDLACore=0")


def test_no_refusal_suggests_a_flag_that_is_on_the_line(read):
    others = f"--onnx=model.onnx {SHAPES} --maxShapes=*:2x32 --versionCompatible --useDLACore=0 --allowGPUFallback"
    details = []
    for flag in (it for it in FLAGS.values() if it.handling == "refused"):
        try:
            read(f"{others} {flag.name}=7" if flag.takes_value else f"{others} {flag.name}")
        except InvalidOptionsError as error:
            details.append(error.detail)
    suggested = set(re.findall(r"--[\w-]+", " ".join(details)))
    assert "--safe" in suggested
    assert suggested.isdisjoint([*re.findall(r"--\w+", others), "--validation-data"])


def test_every_layer_in_fp32_includes_nodes_without_a_name(read, tmp_path):
    model = models.dense()
    for node in model.graph.node:
        node.name = ""
    (tmp_path / "bare.onnx").write_bytes(models.as_bytes(model))
    assert read(f"--fp16 {OBEY} --layerPrecisions=*:fp32", str(tmp_path / "bare.onnx"))[0].options == {}


@pytest.mark.parametrize("constraints", ["", "--precisionConstraints=none"])
@pytest.mark.parametrize("flag", ["--layerPrecisions", "--layerOutputTypes"])
@pytest.mark.parametrize("types", ["add:fp32", "add:int8", "gone:fp32"])
def test_the_types_of_layers_are_ignored_without_constraints(read, constraints, flag, types):
    line, _ = read(f"--fp16 {constraints} {flag}={types}")
    assert line.options == {"precision": "fp16"}
    assert line.notes == [f"{flag} ignored: as in trtexec, it needs --precisionConstraints=obey or prefer."]


def test_all_refusals_come_at_once(read):
    with pytest.raises(InvalidOptionsError) as caught:
        read("--safe --fp16 --markDebug=a --loadEngine=a")
    assert sorted(caught.value.extra["flags"]) == ["--loadEngine", "--markDebug", "--safe"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(
            (it, None)
            for it in [
                "--fp64",
                "--int16",
                "--noFP16",
                "--TF32",
                "--precision",
                "--loadOutputs",
                "--inputShapes",
                "--dla",
            ]
        ),
        *((it, None) for it in ["--maxWorkspace", "--noRefit", "--saveOutputs", "--loadModel", "--tf16"]),
        ("--minShape", "--minShapes"),
        ("--save-engine", "--saveEngine"),
        ("-onnx", "--onnx"),
        ("--layerPrecision", "--layerPrecisions"),
    ],
)
def test_a_hint_never_suggests_a_flag_with_another_meaning(typed, meant):
    with pytest.raises(InvalidOptionsError) as caught:
        Line([typed])
    assert re.findall(r"Did you mean (.*)\?", caught.value.detail) == ([meant] if meant else [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp61", "Did you mean --fp16"),
        ("model.onnx", "--onnx=model.onnx"),
        ("--fp16=false", "--fp16 takes no value"),
        ("--optShapes --fp16", "--optShapes needs a value"),
        ("--saveEngine=", "--saveEngine is empty"),
        ("--workspace=1 --workspace=2", "both '1' and '2'"),
        ("--builderOptimizationLevel=high", "whole number"),
        ("--sparsity=force", "--sparsity=force cannot"),
        ("--sparsity=yes", "disable, enable, force"),
        ("--useDLACore=0 --memPoolSize=workspace:1,dlaSRAM:1", "--memPoolSize cannot.*dlaSRAM"),
        ("--memPoolSize=4096", "workspace:4096"),
        ("--memPoolSize=workspace:-1", "size '-1'"),
        ("--useRuntime=small", "full, lean, dispatch"),
        ("--preview=+new", "Write \\+ or - before"),
        ("--best --stronglyTyped", "Give one"),
        (f"{OBEY} --layerPrecisions=add:fp16", "--layerPrecisions cannot.*'add' cannot run in fp16"),
        (f"--best {OBEY} --layerPrecisions=*:fp16,add:int8", "cannot run in fp16"),
        ("--onnx=model.onnx --output=h", "Export the model with 'h' among them"),
        (f"--fp16 {OBEY} --layerPrecisions=add:float", "type 'float'"),
        ("--inputIOFormats=chw,chw,chw", "3 formats.*'in:0', 'b,c'"),
        ("--shapes=x:1,3,224", "not NAME:VALUE"),
        ("--shapes=x:1*3", "shape '1\\*3'"),
        ("--shapes=q*:1x3", "matches no input"),
        ("--minShapes=a:1 --maxShapes=a:2,b:2", "--minShapes has no shape for 'b'"),
        ("--optShapes=a:1 --optShapes=a:2", "given twice"),
        ("--optShapes=a:1 --profile=0 --optShapes=a:2", "before the first --profile"),
        ("--profile=1 --optShapes=a:1", "--profile=0 is missing"),
        ("--profile=0 --optShapes=a:1 --profile=0", "given twice"),
        ("--useProfile=1", "last profile is 0"),
    ],
)
def test_a_wrong_line_gets_its_cause(read, flags, message):
    with pytest.raises(InvalidOptionsError, match=message):
        read(flags)


def test_a_table_that_is_not_there_is_not_made_up(read):
    with pytest.raises(NotFoundError, match="never invents scales"):
        read("--int8 --calib=absent.cache")
    line = Line(["--int8", "--calib=absent.cache"])
    assert translate(line, ModelFacts("model.onnx"), has_calibration_data=True) is None
    assert line.notes == ["--calib ignored: it names no file, so the scales come from --calibration-data."]


@pytest.mark.parametrize(
    ("flags", "precision", "remainder"),
    [("--fp8", "fp8", "fp32"), ("--fp8 --fp16", "fp8", "fp16"), ("--int4", "int4", "fp32")],
)
def test_fp8_and_int4_quantize_a_float_model(read, flags, precision, remainder):
    assert read(flags)[0].options == {"precision": precision, "remainder": remainder}


def test_fp8_is_taken_for_a_model_that_has_it(read, tmp_path):
    model = models.prequantized(np.zeros((), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)))
    (tmp_path / "fp8.onnx").write_bytes(models.as_bytes(model))
    assert read("--fp8", str(tmp_path / "fp8.onnx"))[0].options == {}


def test_a_scalar_has_no_axes(read):
    assert read("--shapes=k:scalar")[0].options == {"profiles": [{"k": {"min": [], "opt": [], "max": []}}]}


def failure(read, key_of, flags):
    line, table = read(flags)
    with pytest.raises(TrtcacheError) as caught:
        key_of(read_options(None, line.options), table)
    return in_trtexec_terms(caught.value, line)


def test_missing_shapes_come_with_flags_that_work(read, key_of):
    error = failure(read, key_of, "--fp16")
    assert (error.code, "profiles" in error.detail) == ("profile_required", False)
    line, _ = read(error.detail.partition("these flags: ")[2])
    assert line.options["profiles"] == [both(min=[1, 32], opt=[1, 32], max=[8, 32])]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--int8", "calibration_required", "--int8 needs scales"),
        ("--best", "calibration_required", "--best needs scales"),
        ("--useDLACore=5", "invalid_options", "builder.dla_core is --useDLACore"),
        ("--builderOptimizationLevel=9", "invalid_options", "is --builderOptimizationLevel"),
        ("--inputIOFormats=int8:chw32", "invalid_options", "is --inputIOFormats"),
        ("--computeCapabilities=75,120", "target_unavailable", "is --computeCapabilities"),
    ],
)
def test_the_caches_refusals_name_the_flag(read, key_of, flags, code, message):
    error = failure(read, key_of, f"{SHAPES} {flags}")
    assert (error.code, message in error.detail) == (code, True), error.detail


def test_plugins_are_matched_by_name_and_digest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"liba.so": b"a", "libb.so": b"b", "libc.so": b"changed", "libd.so": b"d"}.items():
        (tmp_path / name).write_bytes(content)
    digests = {"a.so": b"a", "liba.so": b"a", "libb.so.1": b"b", "libc.so": b"c", "libe.so": b"e"}

    def options(*flags):
        set_plugins(line := Line(flags), lambda: {it: models.digest(data)[7:] for it, data in digests.items()}, "D")
        return line.options

    flags = "--staticPlugins=./liba.so", f"--dynamicPlugins={tmp_path}/libb.so", "--plugins=libe.so"
    assert options(*flags) == {"plugins": ["liba.so", "libb.so.1", "libe.so"]}
    assert options(flags[0], "--setPluginsToSerialize=liba.so") == {"plugins": ["liba.so"], "embed_plugins": True}
    for path, message in {"libc.so": "other bytes", "libd.so": "has only a.so", "x/libe.so": "no file"}.items():
        with pytest.raises(PluginError, match=message):
            options(f"--staticPlugins={path}")
    with pytest.raises(InvalidOptionsError, match=r"Name libb\.so\.1 too"):
        options(flags[1], "--setPluginsToSerialize=liba.so")


def test_the_program_may_be_named_by_its_path():
    for program in ("/usr/src/tensorrt/bin/trtexec", "./trtexec", r"C:\TensorRT\bin\trtexec.exe", "tensorrt_rtx"):
        assert with_trtexec_as_a_command([program, "--fp16"]) == ["trtexec", "--fp16"]
    for arguments in ([], ["build", "trtexec"], ["trtexec/x"]):
        assert with_trtexec_as_a_command(arguments) == arguments
