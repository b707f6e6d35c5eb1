"""What each engine part's inputs hold when the whole model runs on a data set."""

import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtcache.errors import InvalidCalibrationError
from trtcache_calibration.data.archives import MAX_FILES
from trtcache_calibration.data.batching import Feed, check_batch_bytes
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.facts import Fact
from trtcache_calibration.graph.runtime import Session
from trtcache_service.build.partition.cutting import Cut, Cutter
from trtcache_service.build.partition.split import SavedPart


def write_data(
    model: ir.Model,
    weights_dir: Path,
    parts: Sequence[SavedPart],
    dataset: Dataset,
    role: str,
    on_progress: Callable[[float], None] = lambda _: None,
) -> dict[int, Path]:
    """Runs the unsplit `model` on a data set, and saves the tensors that each part receives as that part's data set.

    It writes `<role>.zip` beside each part, with one .npz per batch, and returns the paths by part index. Only one
    batch is in memory at a time. A part without inputs gets no file.
    """
    names = {it.part.index: [tensor.name for tensor in it.part.inputs] for it in parts if it.part.inputs}
    paths = {it.part.index: it.model.with_name(f"{role}.zip") for it in parts if it.part.inputs}
    if not names:
        return {}
    # Each .npz, and each array in it, counts towards the limit on files.
    most = MAX_FILES // (1 + max(map(len, names.values())))
    if dataset.batch_count > most:
        raise InvalidCalibrationError(
            f"{role} makes {dataset.batch_count} batches; with partition the limit is {most}. Raise "
            "calibration.batch_size, or give fewer samples."
        )
    filled = set()
    with ExitStack() as stack:
        archives = {index: stack.enter_context(zipfile.ZipFile(path, "w")) for index, path in paths.items()}
        wanted = list(dict.fromkeys(name for each in names.values() for name in each))
        for number, (tensors, batch) in enumerate(_run(model, weights_dir, wanted, dataset, role), start=1):
            for index, archive in archives.items():
                feed = {name: tensors[name] for name in names[index]}
                # An empty batch is useless, and the data set reader would reject it.
                if any(array.size for array in feed.values()):
                    _check(feed, batch, index)
                    _add(archive, f"{number:06}.npz", feed)
                    filled.add(index)
            on_progress(number / dataset.batch_count)
    if empty := paths.keys() - filled:
        raise InvalidCalibrationError(
            f"On all of {role} the inputs of part {min(empty)} are empty. Give other samples."
        )
    return paths


def _run(
    model: ir.Model, weights_dir: Path, names: list[str], dataset: Dataset, role: str
) -> Iterator[tuple[Feed, str]]:
    """Yields, for each batch, the values of the tensors in `names` and a description of the batch for errors.

    Only the nodes that compute these tensors are run, so ONNX Runtime need not support the rest of the model.
    """
    values = {value.name: value for node in model.graph for value in node.outputs}
    computed = {name: values[name] for name in names if name in values}
    cutter = Cutter(model)
    cut = cutter.gather(filter(None, (value.producer() for value in computed.values())), cutter.places)
    cut = Cut(cut.nodes, cut.weights, cut.inputs, tuple(computed.values()))
    session = None
    if computed:
        proto = cutter.proto(cut, {value: Fact.declared(value) for value in cut.inputs})
        session = Session(ir.from_proto(proto), weights_dir)
    for number, feed in enumerate(dataset.batches(), start=1):
        batch = f"batch {number} of {dataset.batch_count} of {role}"
        needed = {name: feed[name] for name in (value.name or "" for value in cut.inputs)}
        yield feed | (session.run(list(computed), needed, batch) if session else {}), batch


def _check(feed: Mapping[str, np.ndarray], batch: str, index: int) -> None:
    """Rejects part inputs that `Dataset` would reject later.

    The error from `Dataset` would name a generated file that the user has never seen.
    """
    check_batch_bytes(sum(array.nbytes for array in feed.values()), f"The data for part {index}")
    for name, array in feed.items():
        if not np.isfinite(array).all():
            raise InvalidCalibrationError(
                f"Tensor {name!r}, an input of part {index}, holds NaN or infinity on {batch}. Check that the samples "
                "are preprocessed as for inference, or build without data.",
                tensor=name,
            )
        if len(feed) > 1 and (
            "\\" in name or "\0" in name or name.startswith("./") or not unicodedata.is_normalized("NFC", name)
        ):
            raise InvalidCalibrationError(
                f"Tensor {name!r}, an input of part {index}, has a name that a .npz file cannot hold. Rename it.",
                tensor=name,
            )


def _add(archive: zipfile.ZipFile, name: str, feed: Feed) -> None:
    """Adds one batch to `archive` as a .npz file.

    Each array gets an extra leading axis, so that it is read back as a whole batch whatever its own first axis means.
    """
    # numpy.savez is not used, because its timestamps would make the file differ between runs.
    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member, zipfile.ZipFile(member, "w") as npz:
        for key, array in feed.items():
            with npz.open(zipfile.ZipInfo(f"{key}.npy"), "w") as file:
                np.lib.format.write_array(file, np.ascontiguousarray(array[np.newaxis]), allow_pickle=False)
