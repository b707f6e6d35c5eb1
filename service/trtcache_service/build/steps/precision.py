"""The steps that convert a model to a lower precision: statistics, the calibration table and the conversion."""

from pathlib import Path

from trtcache.keys.specs import NATIVE, SCALES_FROM_MODEL, CalibrationSpec, LoweringSpec, StatisticsSpec
from trtcache.options import AccuracyOptions
from trtcache.precisions import PRECISIONS, engine_precision
from trtcache.record import CalibrationUse, Progress
from trtcache.store.manifests import Table
from trtcache_calibration.calibrate.collect import collect
from trtcache_calibration.calibrate.statistics import Statistics
from trtcache_calibration.cast.convert import require_own_precision
from trtcache_calibration.graph.constants import first_random_node
from trtcache_calibration.lowering.lower import Check, Conversion, Lowering, lower
from trtcache_calibration.lowering.selection import match_table
from trtcache_calibration.quantize.prequantized import read_scales
from trtcache_calibration.tables.text import format_table, parse_table
from trtcache_service.build.model.load import load_reference
from trtcache_service.build.steps.context import BuildContext
from trtcache_service.build.tensorrt.calibrator import calibrate_natively

# A model with its own Q/DQ nodes passes through unchanged, so that its record still reports layers and accuracy.
AS_QUANTIZED = LoweringSpec(precision="int8", remainder="fp32", ranges=None, check=None, limits=AccuracyOptions())


class PrecisionSteps:
    def __init__(self, context: BuildContext) -> None:
        self._context = context
        self._store, self._log = context.store, context.log
        self._table: Table | None = None
        lowering = context.job.spec.lowering
        self._reference = (
            load_reference(self._store, context.job.request) if lowering and lowering.has_reference else None
        )

    def publish_table(self, spec: CalibrationSpec) -> CalibrationUse:
        """Make and store the calibration table, unless it is stored already."""
        self._report("calibrate", 0)
        table, was_cached = self._store.tables.get_or_make(spec, lambda: self._make_table(spec))
        self._table = table
        self._log.write("info", f"{'Reused' if was_cached else 'Published'} the calibration table {spec.key}.")
        match = self._context.loaded.selection.table
        return table.use(was_cached).model_copy(update={"table_entries": match.entries if match else None})

    def lower(self, spec: LoweringSpec, scratch: Path) -> Lowering:
        model = self._context.loaded.model
        if spec.check and (node := first_random_node(model)):
            lowered = self._lower(spec.model_copy(update={"check": None}), scratch)
            lowered.warnings[0] = f"The accuracy of this engine is unchecked: node {node!r} makes random numbers."
        else:
            lowered = self._lower(spec, scratch)
        if spec.precision != "fp32" and not PRECISIONS[spec.precision].is_quantized and lowered.accuracy.layers == 0:
            require_own_precision(model, spec.precision)
        return lowered

    def _lower(self, spec: LoweringSpec, scratch: Path) -> Lowering:
        context = self._context
        # One file is opened once, so that `lower` can tell that it checks on the samples that it fits to.
        data = {feed.data: context.dataset(feed) for feed in (spec.check, spec.fit) if feed}
        own_precision = engine_precision(context.job.spec.precision, context.job.spec.number_types or ())
        conversion = Conversion(
            precision=own_precision if spec.precision == "fp32" else spec.precision,
            remainder=spec.remainder,
            table=self._scales_for(spec),
            ranges=self._statistics(spec.ranges, histograms=False).ranges() if spec.ranges else None,
            keep_float=context.loaded.keep_float,
            fit_data=data[spec.fit.data] if spec.fit else None,
            smoothing=spec.smoothing,
            block_size=spec.block_size,
        )
        check = None
        if spec.check:
            check = Check(
                data=data[spec.check.data], data_name=spec.check.role, limits=spec.limits, reference=self._reference
            )
        return lower(context.loaded.model, conversion, check, self._store.root, scratch, self._report)

    def _scales_for(self, spec: LoweringSpec) -> dict[str, float] | None:
        """The scales to quantize with, or None if trtcache does not quantize the model."""
        if PRECISIONS[spec.precision].is_weights_only:
            return {}
        if not self._table or not PRECISIONS[spec.precision].is_quantized or self._context.loaded.summary.has_int8_qdq:
            return None
        # Parse the stored text, so that a new table and a reused one give the same engine.
        table = parse_table(self._table.text.decode())
        if self._table.manifest.method == NATIVE:  # Such a table also names TensorRT's internal tensors.
            return match_table(self._context.loaded.model, table).scales
        return table

    def _make_table(self, spec: CalibrationSpec) -> tuple[bytes, int | None]:
        """Return the table's text and the number of samples that it was computed from."""
        if spec.native is None:
            scales, samples = self._scales(spec)
            return format_table(scales, spec.method).encode(), samples
        model, dataset = self._context.loaded.model, self._context.dataset(spec.native)
        written = calibrate_natively(
            self._context.backend, model, dataset, lambda done: self._report("calibrate", done)
        )
        text = written.decode(errors="replace").rstrip("\0\n") + "\n"
        match_table(model, parse_table(text))  # refuses a scale that is not finite
        return text.encode(), dataset.samples

    def _scales(self, spec: CalibrationSpec) -> tuple[dict[str, float], int | None]:
        if spec.statistics:
            statistics = self._statistics(spec.statistics, histograms=True)
            return statistics.scales(spec.method, spec.percentile), statistics.samples
        if spec.method == SCALES_FROM_MODEL:
            return read_scales(self._context.loaded.model), None
        return self._context.loaded.supplied_scales, None

    def _statistics(self, spec: StatisticsSpec, *, histograms: bool) -> Statistics:
        """Load or collect statistics. They are stored only with histograms, which every calibration method can use."""
        if (stored := self._store.statistics.get(spec.key)) is not None:
            self._log.write("info", "Reused the statistics of this data; the model is not run for them.")
            return Statistics.from_bytes(stored)
        statistics = collect(
            self._context.loaded.model,
            self._store.root,
            self._context.dataset(spec.feed),
            lambda fraction: self._report("calibrate", fraction),
            histograms=histograms,
        )
        if histograms:
            self._store.statistics.put(spec.key, statistics.to_bytes())
        return statistics

    def _report(self, step: str, fraction: float) -> None:
        self._log.report(Progress.model_validate({"step": step, "fraction": min(round(fraction, 4), 1)}))
