"""Whether each flag of trtexec 8, 10 and 11 and of tensorrt_rtx is honoured, ignored or refused.

In the lists, a name that ends in `=` takes a value.
"""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from trtcache.errors import InvalidOptionsError
from trtcache.options import BuilderOptions
from trtcache.precisions import PRECISIONS


@dataclass(frozen=True)
class Flag:
    name: str
    takes_value: bool
    handling: Literal["honoured", "ignored", "refused"]
    reason: str = ""


# The fields of BuilderOptions and the rows of PRECISIONS name further flags.
_HONOURED = """
    onnx= output= saveEngine= exportLayerInfo= dumpLayerInfo skipInference buildOnly device=
    minShapes= optShapes= maxShapes= shapes= profile= useProfile= inputIOFormats= outputIOFormats=
    best stronglyTyped calib= precisionConstraints= layerPrecisions= layerOutputTypes=
    memPoolSize= workspace= sparsity= useRuntime= tacticSources= preview=
    hardwareCompatibilityLevel= runtimePlatform= computeCapabilities=
    plugins= staticPlugins= dynamicPlugins= setPluginsToSerialize=
"""

_IGNORED = {
    "trtcache builds and does not benchmark": """
        warmUp= duration= iterations= avgRuns= percentile= sleepTime= idleTime= streams= infStreams= threads
        useCudaGraph noCudaGraph useSpinWait noSpinWait noDataTransfers includeDataTransfers exposeDMA useManagedMemory
        separateProfileRun dumpProfile dumpOutput dumpRefit dumpOptimizationProfile timeDeserialize timeRefit
        loadInputs= persistentCacheRatio= allocationStrategy= weightStreamingBudget= refitFromOnnx= asyncFileReader
        leanDLLPath= specializeStrategyDS= rtxCudaGraphStrategy=
    """,
    "trtcache does not benchmark, so no such file is written": """
        exportTimes= exportOutput= exportProfile= dumpRawBindingsToFile saveDebugTensors= saveAllDebugTensors=
        runtimeCacheFile=
    """,
    "trtcache times tactics its own way, and keeps its own timing cache": """
        timingCacheFile= noBuilderCache noCompilationCache avgTiming= minTiming= errorOnTimingCacheMiss
    """,
    "the build's log and temporary files are in the cache": """
        verbose monitorMemory reportCapabilityDLA tempdir= tempfileControls=
    """,
    "engines always hold detailed layer information": "profilingVerbosity= nvtxMode=",
    "calibration takes its shapes from the data": "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=",
    "every build is like that": """
        explicitBatch explicitPrecision nativeInstanceNorm ni ignoreParsedPluginLibs adjustForDLA
    """,
    "without a flag for another precision, the model keeps its own types": "fp32",
    "it checks only a safety engine": "consistency",
    "trtcache has its own limits on accuracy": "accuracyAlgorithm= accuracyThreshold= atol= rtol=",
    "TensorRT 10 dropped it, and a lower --builderOptimizationLevel now shortens a build": "heuristic",
    "trtcache leaves it to TensorRT how to implement a layer, which gives the same results": """
        pluginInstanceNorm pi decomposableAttentions=
    """,
    "the engine is built for its target, with a GPU only if TensorRT needs one": "useGpu cpuOnly",
}

_DLA = "layerDeviceTypes= buildDLAStandalone uint8AsymmetricQuantizationDLA"
_OTHER_FORMATS = "uff= uffInput= uffNHWC model= deploy="
_BATCH = "maxBatch= batch="
_SHAPES = ("--minShapes", "--optShapes", "--maxShapes", "--shapes")

_REFUSED = {
    "no plugin replaces a standard operator here. Give the node an operator of its own": "enablePluginOverride",
    "trtcache marks no debug tensors. Make them outputs of the model": "markDebug= markUnfusedTensorsAsDebugTensors",
    "trtcache builds an ordinary engine, and offers every layer to the DLA. Use trtexec for anything else": _DLA,
    "trtcache builds no safety engines. Use trtexec for those": """
        safe restricted dumpKernelText safetyPlugins= remoteAutoTuningConfig=
    """,
    "trtcache does not search build routes. Use trtexec for that": """
        tuneBuildRoutes= tuneBuildRouteFile= tuningSearch= tuningTimeOut= tuningCacheFile= tuningResultFile= continue
        dryRun helpBuildRoute saveAllEngines setBuildRoute=
    """,
    "that check would not run, and so could not fail. Leave it out: trtcache has a check of its own": """
        loadRefOutputs= refPair=
    """,
    "trtcache builds engines and runs none. Use trtexec for that, or `trtcache info FILE`": """
        loadEngine= getPlanVersionOnly
    """,
    "trtcache reads ONNX alone. Convert the model, and give --onnx": _OTHER_FORMATS,
    "an ONNX model's batch is one of its axes. Give --minShapes, --optShapes and --maxShapes": _BATCH,
}

# Values that ask for what happens anyway.
_DEFAULTS = {"--profilingVerbosity": "detailed", "--maxBatch": "1", "--batch": "1"}
# Flags that differ in one of these words or in a digit are spelt alike, but mean different things.
_MEANING = re.compile(r"^--no|min|max|opt|input|output|load|save|dump|export|calib|static|dynamic|layer|ref|[0-9]")
_FORM = "Flags are written as --onnx=model.onnx. Give options that trtexec has no flag for in --options=FILE."


def _flags(words: str, handling: Literal["honoured", "ignored", "refused"], reason: str = "") -> list[Flag]:
    return [Flag(f"--{word.rstrip('=')}", word.endswith("="), handling, reason) for word in words.split()]


# The keys are in lower case, because published command lines also have spellings such as --warmup and --useGPU.
FLAGS = {
    flag.name.lower(): flag
    for flag in (
        *_flags(_HONOURED, "honoured"),
        *(flag for reason, words in _IGNORED.items() for flag in _flags(words, "ignored", reason)),
        *(flag for reason, words in _REFUSED.items() for flag in _flags(words, "refused", reason)),
        # These come last, so that a new option or precision replaces its flag's entry in the lists above.
        *(Flag(it.trtexec_flag, False, "honoured") for it in PRECISIONS.values() if it.trtexec_flag),
        *(
            Flag(name, BuilderOptions.model_fields[option].annotation is not bool, "honoured")
            for option, setting in BuilderOptions.settings()
            for name in setting.trtexec
        ),
    )
}


def find_flag(name: str) -> Flag:
    if flag := FLAGS.get(name.lower()):
        return flag
    remedy = f"Did you mean {meant.name}?" if (meant := _misspelt(name[:100].lower())) else _FORM
    raise InvalidOptionsError(f"{name!r:.200} is no flag of trtexec that trtcache knows. {remedy}")


def _misspelt(name: str) -> Flag | None:
    """The one flag that `name` is a slip of the pen for, or None."""
    name = "--" + re.sub(r"[-_]", "", name)
    meaning = sorted(_MEANING.findall(name))
    alike = [known for known in FLAGS if sorted(_MEANING.findall(known)) == meaning]
    nearest = difflib.get_close_matches(name[2:], [known[2:] for known in alike], n=1, cutoff=0.75)
    return FLAGS[f"--{nearest[0]}"] if nearest and (len(name) > 6 or sorted(nearest[0]) == sorted(name[2:])) else None


def ignored_if_harmless(flag: Flag, given: Collection[str]) -> Flag:
    """Ignore a refused flag if it has no effect beside the line's other flags, which are `given`."""
    harmless = (
        (_DLA, "--useDLACore" not in given, "the line does not build for a DLA"),
        (_OTHER_FORMATS, "--onnx" in given, "it is for Caffe and UFF models, and the line has an ONNX model"),
        (_BATCH, any(name in given for name in _SHAPES), "the line's shapes set an ONNX model's batch"),
    )
    for words, applies, reason in harmless:
        if applies and flag in _flags(words, "refused", flag.reason):
            return replace(flag, handling="ignored", reason=reason)
    return flag


def is_default(flag: Flag, value: str) -> bool:
    return value.lower() == _DEFAULTS.get(flag.name)
