"""Gets the real models that tested_models.py builds: python benchmarks/export_models.py FOLDER [NAME...]

A model whose authors publish ONNX is downloaded. The others are exported with PyTorch, which needs the packages torch,
transformers, timm and onnxscript. A model that is already in FOLDER is left alone.
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def download(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def load(kind: str, repository: str) -> Any:
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32, attn_implementation="eager")


def export(
    model: Any, run: Callable[..., Any], inputs: dict[str, tuple[Any, dict[int, str]]], outputs: list[str], path: Path
) -> None:
    """Exports `run`, which calls `model`. Each input has a sample and the names of its dynamic axes."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return run(*tensors)

    torch.onnx.export(
        Wrapper().eval(),
        tuple(sample for sample, _ in inputs.values()),
        path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(tuple(axes for _, axes in inputs.values()),),
        external_data=False,
        verbose=False,
    )


def resnet(path: Path) -> None:
    import torch

    model = load("AutoModelForImageClassification", "microsoft/resnet-50")
    inputs = {"pixel_values": (torch.zeros(2, 3, 224, 224), {0: "batch"})}
    export(model, lambda pixels: model(pixels).logits, inputs, ["logits"], path)


def detr(path: Path) -> None:
    import torch

    model = load("AutoModelForObjectDetection", "facebook/detr-resnet-50")

    def run(pixels: Any) -> Any:
        found = model(pixels)
        return found.logits, found.pred_boxes

    inputs = {"pixel_values": (torch.zeros(2, 3, 192, 256), {0: "batch", 2: "height", 3: "width"})}
    export(model, run, inputs, ["logits", "pred_boxes"], path)


def whisper_encoder(path: Path) -> None:
    import torch

    model = load("WhisperModel", "openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.zeros(2, 80, 3000), {0: "batch"})}
    export(model, lambda features: model(features).last_hidden_state, inputs, ["last_hidden_state"], path)


def whisper_decoder(path: Path) -> None:
    import torch

    model = load("WhisperForConditionalGeneration", "openai/whisper-tiny")

    def run(tokens: Any, encoded: Any) -> Any:
        decoded = model.model.decoder(tokens, encoder_hidden_states=encoded, use_cache=False)
        return model.proj_out(decoded.last_hidden_state)

    inputs = {
        "input_ids": (torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "sequence"}),
        "encoder_hidden_states": (torch.zeros(2, 1500, 384), {0: "batch"}),
    }
    export(model, run, inputs, ["logits"], path)


def smollm2(path: Path) -> None:
    """The inputs and outputs have the names that Optimum gives them."""
    import torch
    import transformers

    model = load("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    config = model.config
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]

    def run(tokens: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        found = model(tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        return found.logits, *(it for layer in found.past_key_values.layers for it in (layer.keys, layer.values))

    new = {0: "batch", 1: "sequence"}
    past_shape = (2, config.num_key_value_heads, 7, config.head_dim)
    inputs = {
        "input_ids": (torch.ones(2, 5, dtype=torch.int64), new),
        "attention_mask": (torch.ones(2, 12, dtype=torch.int64), {0: "batch", 1: "past + sequence"}),
        "position_ids": (torch.arange(7, 12).repeat(2, 1), new),
    } | {f"past_key_values.{name}": (torch.zeros(past_shape), {0: "batch", 2: "past"}) for name in names}
    export(model, run, inputs, ["logits", *(f"present.{name}" for name in names)], path)


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": partial(download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "resnet50": resnet,
    "whisper-encoder": whisper_encoder,
    "whisper-decoder": whisper_decoder,
    "detr": detr,
    "smollm2": smollm2,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        if not (target := folder / f"{name}.onnx").exists():
            MODELS[name](unfinished := folder / f"{name}.unfinished.onnx")
            unfinished.rename(target)
