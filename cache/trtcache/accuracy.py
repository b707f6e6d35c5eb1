"""The accuracy report in the record of an engine."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

DataName = Literal["validation_data", "calibration_data"]


class OutputAccuracy(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    cosine: float | None = Field(
        description="Cosine similarity with the original model's output after subtracting each sample's mean, averaged "
        "over the samples. If a sample has only one or two values, it is one cosine over all samples. Null for "
        "integers and bools."
    )
    cosine_of: str | None = Field(
        None,
        description="Null if `cosine` is of the whole output. Otherwise the part or aspect of the output that came out "
        "worse and counts instead, such as the scores beside boxes. Axes count from the end: -1 is the last.",
    )
    max_error: float | None = Field(
        description="Largest absolute difference from the original model's output. Null if a value became NaN or "
        "infinite."
    )
    top1_agreement: float | None = Field(
        description="For a vector of scores, or one for each token, the share of vectors whose highest score is at the "
        "same index as in the original model. For integers and bools, the share of values that are unchanged. "
        "Otherwise null."
    )


class Latency(BaseModel):
    """The time of one run at a profile's `opt` shapes, measured with CUDA events. Copies are not included."""

    profile: int
    median_ms: float
    runs: int


class GpuAccuracy(BaseModel):
    """The engine's outputs on a GPU, compared with the original model's outputs in ONNX Runtime on the CPU."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str = Field(description="Name of the GPU.")
    data: DataName | Literal["random"] | None = Field(
        None, description="The inputs on which the outputs were compared. Null if nothing could be compared."
    )
    samples: int | None = None
    met: bool | None = Field(
        None, description="Whether the accuracy limits were met. Null if no limit applies, as with random inputs."
    )
    cosine: float | None = Field(None, description="Lowest cosine similarity among the outputs.")
    top1_agreement: float | None = Field(None, description="Lowest top-1 agreement among the outputs that have one.")
    outputs: list[OutputAccuracy] = []
    latency: list[Latency] = []

    def summary(self) -> str:
        data = "random inputs" if self.data == "random" else self.data
        findings = [] if self.cosine is None else [f"cosine {self.cosine:.4f} with {data}"]
        findings += [f"{it.median_ms:.3g} ms in profile {it.profile}" for it in self.latency]
        return f"On {self.name}: {', '.join(findings) or 'loaded, but not run'}"


class ScaleChange(BaseModel):
    """How the input of a layer is quantized, if that differs from the calibration table."""

    table_scale: float | None = Field(
        description="The scale that gives the tensor the table's range in this precision. Null for int4."
    )
    scale: float | None = Field(description="The scale in the engine, applied after smoothing. Null for int4.")
    smoothed: bool = Field(description="Whether each channel is divided by a factor that was moved into the weights.")
    shifted: bool = Field(description="Whether each channel has an offset subtracted that was moved into the bias.")


class Accuracy(BaseModel):
    """How close the model in lower precision is to the original. All but `gpu` is simulated on the CPU."""

    model_config = ConfigDict(allow_inf_nan=False)

    checked: bool = Field(
        description="Whether accuracy was measured on the CPU. If false, every measurement outside `gpu` is null."
    )
    met: bool | None = Field(None, description="Whether the accuracy limits were met. Null if no limit applies.")
    cosine: float | None = Field(None, description="Lowest cosine similarity among the outputs.")
    top1_agreement: float | None = Field(None, description="Lowest top-1 agreement among the outputs that have one.")
    cosine_before_repair: float | None = Field(
        None, description="Cosine similarity before the repair. Null if there was no repair."
    )
    held_out_cosine: float | None = Field(
        None,
        description="Cosine similarity on the samples that were not used to fit scales and weights. It must meet the "
        "limit too. Null if nothing was fitted to the checked samples, or if there were too few to hold some out.",
    )
    compared_with: str | None = Field(
        None,
        description="`float_model`: the uploaded model. `reference_model`: that part of the request. "
        "`quantized_model`: the uploaded model, which was quantized already, so its own loss is left out.",
    )
    measured_on: Literal["onnxruntime-cpu"] | None = Field(
        None, description="The runtime that simulated the lower precision."
    )
    data: DataName | None = Field(None, description="The samples on which the two models were compared.")
    samples: int | None = None
    outputs: list[OutputAccuracy] = []
    layers: int = Field(
        description="Number of layers. For a quantized precision these are the layers with weights; for fp16 and "
        "bf16, all nodes that compute in floating point."
    )
    layers_lowered: int = Field(description="Number of layers that were converted to the requested precision.")
    kept_float: list[str] = Field(
        [], description="Names of the nodes that stay in higher precision. They can be passed to `keep_float`."
    )
    kept_float_reasons: dict[str, str] = Field(
        {},
        description="Why each node stays in higher precision: `keep_float`, `repair`, `subgraph`, `no scale`, "
        "`small`, `output layer`, `block size`, `unsupported operator`, `unsupported weights`, or a cause such as "
        "overflow.",
    )
    layers_refined: int = Field(0, description="Number of layers with GPTQ-style rounding and a corrected bias.")
    changed_scales: dict[str, ScaleChange] = Field(
        {}, description="By tensor name, the inputs of layers that are not quantized as the calibration table says."
    )
    gpu: GpuAccuracy | None = Field(
        None, description="Measurements of the engine itself. Null if no GPU could load it."
    )
