"""Running a new engine beside the original model in ONNX Runtime, and timing it."""

import statistics
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np

from trtcache.accuracy import GpuAccuracy, Latency
from trtcache.errors import AccuracyNotMetError, BuildFailedError, TrtcacheError, listed
from trtcache.graph.summary import InputSpec
from trtcache.keys.specs import BuildSpec
from trtcache.options import Profile
from trtcache_calibration.accuracy.comparison import Comparison
from trtcache_calibration.accuracy.evaluation import misses, row_count
from trtcache_calibration.accuracy.outputs import output_kinds
from trtcache_calibration.data.batching import Feed
from trtcache_calibration.data.datasets import Dataset
from trtcache_calibration.graph.constants import first_random_node
from trtcache_calibration.graph.runtime import Session
from trtcache_service.build.model.load import LoadedModel
from trtcache_service.build.process.log import BuildLog
from trtcache_service.build.tensorrt.loaded_engine import LoadedEngine

_WARM_UP_RUNS = 2
_TIMED_RUNS = (3, 50)  # at least, and at most
_TIMED_MILLISECONDS = 500


class GpuCheck:
    def __init__(
        self, engine: LoadedEngine, spec: BuildSpec, original: LoadedModel, weights_dir: Path, log: BuildLog
    ) -> None:
        self._engine = engine
        self._spec = spec
        self._original = original.model
        self._inputs = original.summary.inputs
        self._log = log
        self._weights_dir = weights_dir
        self._profiles = spec.profiles or [{}]
        self._session: Session | None = None
        self._outputs: list[str] = []
        self.warnings = list(engine.warnings)

    def run(self, dataset: Dataset | None) -> GpuAccuracy:
        """Check the accuracy limits on `dataset`, and time each profile. Results on random inputs can only warn."""
        result = GpuAccuracy(name=self._engine.device.gpu.name)
        if obstacle := self._engine.obstacle():
            self.warnings.append(f"The engine was loaded on the GPU but not run: {obstacle}.")
            return result
        self._open_reference()
        if dataset and self._outputs:
            self._compare_on(dataset, result)
        on_random = Comparison(self._outputs, output_kinds(self._original))
        # Random inputs come last, because inputs that a model was not made for can leave the GPU in a failed state.
        for index, profile in enumerate(self._profiles):
            if (latency := self._try_random(index, profile, on_random)) is not None:
                result.latency.append(latency)
        if result.data is None and self._outputs and result.latency:
            _record(result, on_random)
            result.data = "random"
            if missed := misses(on_random, self._spec.limits):
                self.warnings.append(
                    f"On the GPU, with random inputs, {listed(missed, '; ')}. Such inputs may not suit the model; "
                    "give validation_data to know."
                )
        return result

    def _open_reference(self) -> None:
        try:
            self._session = Session(self._original, self._weights_dir)
        except TrtcacheError as error:
            why = f"ONNX Runtime cannot load the model ({error.detail.rpartition('ONNX Runtime says: ')[2]:.300})"
        else:
            if (node := first_random_node(self._original)) is None:
                self._outputs = [name for name in self._engine.outputs if name in self._session.numeric_tensors()]
                return
            why = f"node {node!r} makes random numbers"
        self.warnings.append(f"The engine's outputs on the GPU were not compared with the model's: {why}.")

    def _compare_on(self, dataset: Dataset, result: GpuAccuracy) -> None:
        assert self._session is not None
        assert self._spec.check is not None
        role, comparison = self._spec.check.role, Comparison(self._outputs, output_kinds(self._original))
        is_batched, left, samples = dataset.samples > dataset.batch_count, dataset.samples, 0
        for number, feed in enumerate(dataset.batches(), start=1):
            rows = row_count(feed)
            real_rows = min(rows, left) if is_batched and left > 0 else rows  # The last batch may be padded.
            left -= real_rows
            if (fit := self._fit(feed)) is not None:
                profile, fitted = fit
                expected = self._session.run(self._outputs, fitted, f"batch {number} of {role}")
                comparison.add(expected, self._engine.run(profile, fitted), row_count(fitted), real_rows)
                samples += real_rows if is_batched else 1
        if samples < dataset.samples:
            self.warnings.append(
                f"{dataset.samples - samples} of the {dataset.samples} samples of {role} fit no profile, so the engine "
                "was not run on them. Check their shapes, and calibration.batch_size."
            )
        if samples:
            _record(result, comparison)
            result.data, result.samples = role, samples
            self._judge(result, misses(comparison, self._spec.limits))

    def _judge(self, result: GpuAccuracy, missed: list[str] | None) -> None:
        result.met = None if missed is None else not missed
        if not missed:
            return
        finding = f"On {result.name}, on {result.data}, {listed(missed, '; ')}."
        if self._spec.limits.on_miss != "warn":
            raise AccuracyNotMetError(
                f"{finding} That is the engine itself, which repair cannot change. Use a higher precision, keep_float "
                "or builder.tf32 false, lower the limit, or set accuracy.on_miss to warn.",
                cosine=result.cosine,
                top1_agreement=result.top1_agreement,
            )
        self.warnings.append(finding)

    def _fit(self, feed: Feed) -> tuple[int, Feed] | None:
        """Find a profile that accepts the batch.

        A batch that is too small for every profile has its samples repeated.
        """
        rows = row_count(feed)
        can_repeat = all(array.shape[:1] == (rows,) for array in feed.values())
        least = {it.min[0] for profile in self._profiles for it in profile.values() if it.min} if can_repeat else set()
        for count in [rows, *sorted(count for count in least if count > rows)]:
            fitted = feed if count == rows else {name: it[np.arange(count) % rows] for name, it in feed.items()}
            for index, profile in enumerate(self._profiles):
                if all(self._takes(model_input, profile, fitted) for model_input in self._inputs):
                    return index, fitted
        return None

    def _takes(self, model_input: InputSpec, profile: Profile, feed: Feed) -> bool:
        array = feed[model_input.name]
        if self._engine.takes_values(model_input.name):
            sizes = array.ravel().tolist()
        elif model_input.is_dynamic:
            sizes = list(array.shape)
        else:
            return array.shape == model_input.shape
        given = profile[model_input.name]
        return len(sizes) == len(given.min) and all(
            low <= size <= high for low, size, high in zip(given.min, sizes, given.max, strict=True)
        )

    def _try_random(self, index: int, profile: Profile, comparison: Comparison) -> Latency | None:
        feed = self._random_feed(profile)
        expected = {}
        if self._session:
            try:
                expected = self._session.run(self._outputs, feed, "random inputs")
            except TrtcacheError:
                self.warnings.append(f"Profile {index} was not timed: the model does not run on random inputs.")
                return None
        try:
            found = self._engine.run(index, feed)
        except BuildFailedError as error:
            if expected:
                raise
            self.warnings.append(
                f"Profile {index} of the engine failed on random inputs, which may not suit the model. The build log "
                "has TensorRT's or CUDA's error."
            )
            self._log.write("error", error.detail)
            return None
        comparison.add(expected, found, row_count(feed), row_count(feed))
        return self._time(index)

    def _random_feed(self, profile: Profile) -> Feed:
        """Floats from 0 to 1 and otherwise ones, which few models refuse as an index, a mask or a divisor."""
        random = np.random.default_rng(0)
        feed = {}
        for model_input in self._inputs:
            shape = (
                profile[model_input.name].optimum
                if model_input.is_dynamic
                else [int(size or 0) for size in model_input.shape or ()]
            )
            if self._engine.takes_values(model_input.name):
                feed[model_input.name] = np.array(profile[model_input.name].optimum, model_input.dtype).reshape(shape)
            elif "float" in model_input.dtype:
                feed[model_input.name] = random.random(shape, np.float32).astype(model_input.dtype, copy=False)
            else:
                feed[model_input.name] = np.ones(shape, model_input.dtype)
        return feed

    def _time(self, profile: int) -> Latency:
        times: list[float] = []
        least, most = (_WARM_UP_RUNS + runs for runs in _TIMED_RUNS)
        while len(times) < least or (len(times) < most and sum(times) < _TIMED_MILLISECONDS):
            with self._engine.device.timed(times):
                self._engine.enqueue()
        timed = times[_WARM_UP_RUNS:]
        return Latency(profile=profile, median_ms=round(statistics.median(timed), 4), runs=len(timed))


def _record(result: GpuAccuracy, comparison: Comparison) -> None:
    result.cosine, result.top1_agreement = comparison.cosine, comparison.top1_agreement
    result.outputs = comparison.report()
