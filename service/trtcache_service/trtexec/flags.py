"""Whether each flag of trtexec 8, 10 and 11 and of tensorrt_rtx is honoured, ignored or refused.

In the lists, a name that ends in `=` takes a value.
"""

import difflib
from dataclasses import dataclass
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
    onnx= saveEngine= exportLayerInfo= dumpLayerInfo skipInference buildOnly device=
    minShapes= optShapes= maxShapes= shapes= profile= useProfile= inputIOFormats= outputIOFormats=
    best stronglyTyped calib= precisionConstraints= layerPrecisions= layerOutputTypes=
    memPoolSize= workspace= sparsity= excludeLeanRuntime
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
        timingCacheFile= noBuilderCache noCompilationCache avgTiming= minTiming=
    """,
    "the build's log and temporary files are in the cache": """
        verbose monitorMemory reportCapabilityDLA tempdir= tempfileControls=
    """,
    "engines always hold detailed layer information": "profilingVerbosity= nvtxMode=",
    "calibration takes its shapes from the data": "minShapesCalib= optShapesCalib= maxShapesCalib= calibProfile=",
    "every build is like that": "explicitBatch explicitPrecision nativeInstanceNorm ni ignoreParsedPluginLibs",
}

_REFUSED = {
    "trtcache has no such builder setting. Leave it out": """
        tacticSources= preview= maxAuxStreams= maxTactics= tilingOptimizationLevel= l2LimitForTiling= directIO
        distributiveIndependence decomposableAttentions= errorOnTimingCacheMiss setBuildRoute= useRuntime=
        pluginInstanceNorm pi enablePluginOverride
    """,
    "trtcache marks no debug tensors. Make them outputs of the model": "markDebug= markUnfusedTensorsAsDebugTensors",
    "of the DLA's settings, trtcache has --useDLACore and --allowGPUFallback alone": """
        layerDeviceTypes= buildDLAStandalone adjustForDLA uint8AsymmetricQuantizationDLA
    """,
    "trtcache builds no safety engines. Use trtexec for those": """
        safe restricted consistency dumpKernelText safetyPlugins= remoteAutoTuningConfig= cpuOnly
    """,
    "trtcache does not search build routes. Use trtexec for that": """
        tuneBuildRoutes= tuneBuildRouteFile= tuningSearch= tuningTimeOut= tuningCacheFile= tuningResultFile= continue
        dryRun helpBuildRoute saveAllEngines
    """,
    "that check would not run, and so could not fail. Give --validation-data in its place": """
        loadRefOutputs= refPair= accuracyAlgorithm= accuracyThreshold= atol= rtol=
    """,
    "trtcache builds engines and runs none. Use trtexec for that, or `trtcache info FILE`": """
        loadEngine= getPlanVersionOnly
    """,
    "trtcache reads ONNX alone. Convert the model, and give --onnx": "uff= uffInput= uffNHWC model= deploy= output=",
    "an ONNX model's batch is one of its axes. Give --minShapes, --optShapes and --maxShapes": "maxBatch= batch=",
    "TensorRT 10 dropped it. Give --builderOptimizationLevel=2": "heuristic",
    "the key must name the GPU. Give --computeCapabilities, such as 89": "useGpu",
}

# Values that ask for what TensorRT 10 and later do anyway. A flag may join several with commas.
_DEFAULTS = {
    "--tacticSources": "-cublas -cublaslt -cublas_lt -cudnn +edge_mask_convolutions +jit_convolutions",
    "--preview": """
        +fasterdynamicshapes0805 +disableexternaltacticsourcesforcore0805 +profilesharing0806
        -aliasedpluginio1003 -runtimeactivationresize
    """,
    "--maxAuxStreams": "-1",
    "--maxTactics": "-1",
    "--tilingOptimizationLevel": "0",
    "--l2LimitForTiling": "-1",
    "--useRuntime": "full",
    "--profilingVerbosity": "detailed",
}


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
    nearest = difflib.get_close_matches(name[:100].lower(), FLAGS, n=1, cutoff=0.7)
    remedy = f"Did you mean {FLAGS[nearest[0]].name}?" if nearest else "Flags are written as --onnx=model.onnx."
    raise InvalidOptionsError(f"{name!r:.200} is no flag of trtexec that trtcache knows. {remedy}")


def is_default(flag: Flag, value: str) -> bool:
    return set(value.lower().split(",")) <= set(_DEFAULTS.get(flag.name, "").split())
