"""Exports the models that precision.py measures, as FOLDER/NAME/{model.onnx,calibration.npz,unseen.npz}.

Usage: precision_models.py FOLDER [NAME...]
Run it with the peers' Python. Images are random crops of the photos that come with scikit-image, and texts are
sentences of Python's language reference. 32 samples calibrate, and 64 others are kept for the comparison.
"""

import random
import re
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import skimage
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

CALIBRATION, UNSEEN = 32, 64
SIDE, CROPS_PER_PHOTO = 224, 6
TOKENS, SENTENCES_PER_TEXT = 48, 5
MINILM = "Xenova/all-MiniLM-L6-v2"
EXPORTED = {  # The repository, the class that loads it, and the output to keep.
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", "logits"),
    "dinov2": ("facebook/dinov2-small", "AutoModel", "pooler_output"),
    "distilbert-qa": (
        "distilbert/distilbert-base-cased-distilled-squad",
        "AutoModelForQuestionAnswering",
        "start_logits",
    ),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", "logits"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "logits"),
    "e5": ("intfloat/e5-small-v2", "AutoModel", "last_hidden_state"),
    "t5-encoder": ("google-t5/t5-small", "T5EncoderModel", "last_hidden_state"),
    "roberta": ("FacebookAI/roberta-base", "AutoModel", "last_hidden_state"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", "logits"),
}


def images() -> np.ndarray:
    generator, found = np.random.default_rng(0), []
    files = sorted(Path(skimage.data_dir).iterdir())
    photos = [Image.open(file).convert("RGB") for file in files if file.suffix in (".jpg", ".png")]
    for photo in (it for it in photos if min(it.size) >= SIDE for _ in range(CROPS_PER_PHOTO)):
        size = int(generator.uniform(0.5, 1) * min(photo.size))
        left, top = generator.integers(photo.width - size + 1), generator.integers(photo.height - size + 1)
        found.append(photo.crop((left, top, left + size, top + size)).resize((SIDE, SIDE)))
    pixels = (np.array(found, np.float32) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return generator.permutation(pixels.transpose(0, 3, 1, 2)).astype(np.float32, order="C")


def texts(repository: str) -> np.ndarray:
    reference = re.sub(r'[-\s*="+|]+', " ", " ".join(text for _, text in sorted(topics.items())))
    sentences = sorted({it for it in re.split(r"(?<=\.) ", reference) if 60 < len(it) < 400})
    groups = np.random.default_rng(0).permutation(sentences)[: (CALIBRATION + UNSEEN) * SENTENCES_PER_TEXT]
    joined = [" ".join(group) for group in groups.reshape(-1, SENTENCES_PER_TEXT)]
    tokenize = transformers.AutoTokenizer.from_pretrained(repository)
    return np.int64(tokenize(joined, truncation=True, max_length=TOKENS).input_ids)


def export(name: str, path: Path) -> dict[str, np.ndarray]:
    repository, loader, output = EXPORTED[name]

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            load = getattr(transformers, loader).from_pretrained
            self.model = load(repository, dtype=torch.float32, attn_implementation="eager")
            self.model.config.use_cache = False

        def forward(self, value: torch.Tensor) -> torch.Tensor:
            return self.model(value)[output]

    wrapper = Wrapper().eval()
    input_name = wrapper.model.main_input_name
    samples = images() if input_name == "pixel_values" else texts(repository)
    if name == "resnet50":
        samples = np.concatenate([samples[:CALIBRATION], samples[-UNSEEN:]])
        settings = {"dynamo": False, "opset_version": 17, "dynamic_axes": {input_name: {0: "batch"}}}
    else:
        settings = {"external_data": False, "verbose": False}
    example = (torch.from_numpy(samples[:1]),)
    torch.onnx.export(wrapper, example, path, input_names=[input_name], output_names=["output"], **settings)
    return {input_name: samples}


def minilm(path: Path) -> dict[str, np.ndarray]:
    """The Hub's own ONNX file, with single sentences that are padded to one length."""
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), path)
    pieces = {piece for text in topics.values() for piece in re.split(r"(?<=\.) ", " ".join(text.split()))}
    prose = sorted(piece for piece in pieces if re.fullmatch(r"[A-Z][A-Za-z ,-]{40,200}\.", piece))
    encoder = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    encoder.enable_padding()
    encodings = encoder.encode_batch(random.Random(0).sample(prose, CALIBRATION + UNSEEN))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.int64([getattr(it, field) for it in encodings]) for name, field in fields.items()}


def main() -> None:
    for name in sys.argv[2:] or [*EXPORTED, "minilm"]:
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        arrays = minilm(folder / "model.onnx") if name == "minilm" else export(name, folder / "model.onnx")
        for file, rows in ("calibration", slice(CALIBRATION)), ("unseen", slice(CALIBRATION, CALIBRATION + UNSEEN)):
            np.savez(folder / f"{file}.npz", **{key: array[rows] for key, array in arrays.items()})


if __name__ == "__main__":
    main()
