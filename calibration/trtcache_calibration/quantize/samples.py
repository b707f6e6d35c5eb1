"""Samples the inputs of layers from the calibration data. The samples go to a file, so memory stays constant."""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.branches import with_visible
from trtcache_calibration.graph.runtime import Session
from trtcache_calibration.quantize.formats import Floats
from trtcache_calibration.quantize.layers import Layer

_ROWS = (1024, 4096)  # The fewest and the most rows to keep for a layer.
_ROWS_PER_INPUT = 3


@dataclass
class _Sampled:
    layer: Layer
    ranges: dict[int, Floats] = field(default_factory=dict)  # By half of the data: each channel's lowest and highest.
    pieces: list[tuple[int, int, int]] = field(default_factory=list)  # half of the data, offset in the file, rows


class LayerInputs:
    """For each layer and each half of the data: the range of each input channel, and a random sample of rows."""

    def __init__(
        self,
        model: ir.Model,
        layers: Sequence[Layer],
        dataset: Dataset,
        held_out: Container[int],
        weights_dir: Path,
        path: Path,
        on_progress: Callable[[float], None],
    ) -> None:
        """The batches with the indices `held_out` are not used."""
        self._path = path
        self._sampled = {sharing_key(layer): _Sampled(layer) for layer in layers}
        visible, names = with_visible(model, (layer.input for layer in layers))
        computed = [name for value, name in names.items() if not value.is_graph_input()]
        session = Session(visible, weights_dir, exposed=computed, optimize="all")
        random, count = np.random.default_rng(0), sum(it not in held_out for it in range(dataset.batch_count))
        used = ((number, feed) for number, feed in enumerate(dataset.batches()) if number not in held_out)
        with path.open("wb") as file:
            for index, (number, feed) in enumerate(used):
                tensors = feed | session.run(computed, feed, f"calibration batch {number + 1} of {dataset.batch_count}")
                for sampled in self._sampled.values():
                    tensor, layer = tensors[names[sampled.layer.input]], sampled.layer
                    wanted = int(np.clip(_ROWS_PER_INPUT * layer.input_count, *_ROWS))
                    share = wanted * (index + 1) // count - wanted * index // count
                    # A single batch is cut into the two halves.
                    is_cut = count == 1 and tensor.ndim > 1
                    parts = dict(enumerate(np.array_split(tensor, 2))) if is_cut else {2 * index // count: tensor}
                    for half, part in ((half, part) for half, part in parts.items() if part.size):
                        _widen_ranges(sampled, half, part)
                        if share:
                            rows = _sample_rows(layer, part, share * len(part) // len(tensor), random)
                            sampled.pieces.append((half, file.tell(), len(rows)))
                            file.write(np.ascontiguousarray(rows, np.float32).data)
                del tensors
                on_progress((index + 1) / count)

    def covers(self, layer: Layer) -> bool:
        """False if no sample reached the layer, or if its input was not always finite."""
        sampled = self._sampled.get(sharing_key(layer))
        return sampled is not None and bool(sampled.pieces) and bool(np.isfinite(self.ranges(layer)).all())

    def ranges(self, layer: Layer, half: int | None = None) -> Floats:
        """Return [lowest, highest] of each channel in one half of the data. None, or an empty half, means all data."""
        ranges = self._sampled[sharing_key(layer)].ranges
        return ranges[half] if half in ranges else _joined(list(ranges.values()))

    def rows(self, layer: Layer, half: int | None = None) -> Floats:
        """Read the sample as [groups, rows, inputs]. `half` is as for `ranges`."""
        pieces = self._sampled[sharing_key(layer)].pieces
        pieces = [piece for piece in pieces if piece[0] == half] or pieces
        rows = np.empty((sum(count for _, _, count in pieces), layer.groups, layer.input_count), np.float32)
        start = 0
        with self._path.open("rb") as file:
            for _, offset, count in pieces:
                file.seek(offset)
                file.readinto(rows[start : start + count].data)
                start += count
        return rows.transpose(1, 0, 2)


def sharing_key(layer: Layer) -> Hashable:
    """Layers with equal keys have the same rows, like the query, key and value projections of attention."""
    return layer if layer.is_convolution else layer.input


def _widen_ranges(sampled: _Sampled, half: int, tensor: NDArray[Any]) -> None:
    axes = (0, *range(2, tensor.ndim)) if sampled.layer.is_convolution else tuple(range(tensor.ndim - 1))
    found = np.array([tensor.min(axis=axes), tensor.max(axis=axes)], np.float32)
    sampled.ranges[half] = _joined([found, sampled.ranges.get(half, found)])


def _joined(ranges: list[Floats]) -> Floats:
    return np.array([np.min(ranges, axis=0)[0], np.max(ranges, axis=0)[1]])


def _sample_rows(layer: Layer, tensor: NDArray[Any], count: int, random: np.random.Generator) -> NDArray[Any]:
    """Return up to `count` rows. A convolution's rows are its input patches, at any position whatever its stride."""
    if not layer.is_convolution:
        rows = tensor.reshape(-1, tensor.shape[-1])
        return rows if len(rows) <= count else rows[random.choice(len(rows), count, replace=False)]
    kernel, spatial = layer.shape[2:], tuple(range(2, tensor.ndim))
    dilations = layer.node.attributes.get_ints("dilations") or [1] * len(kernel)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    if layer.pads:
        tensor = np.pad(tensor, [(0, 0), (0, 0), *(((span - 1) // 2, span // 2) for span in spans)])
    windows: Any = np.lib.stride_tricks.sliding_window_view(tensor, spans, spatial)
    patches = np.moveaxis(windows[(..., *(slice(None, None, it) for it in dilations))], 1, tensor.ndim - 1)
    positions = patches.shape[: tensor.ndim - 1]
    total = int(np.prod(positions))
    chosen = np.sort(random.choice(total, min(count, total), replace=False))
    return np.asarray(patches[np.unravel_index(chosen, positions)])
