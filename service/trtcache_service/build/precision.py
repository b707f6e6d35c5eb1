"""The steps of a build that lower its precision: statistics, a published table, and the lowered model."""

from pathlib import Path

from trtcache.options import AccuracyOptions
from trtcache.plans import NATIVE, SCALES_FROM_MODEL, CalibrationPlan, LoweringPlan, StatisticsPlan
from trtcache.record import CalibrationUse, Progress
from trtcache.store.tables import Table
from trtcache_calibration.applicability import first_random_node, require_own_precision
from trtcache_calibration.collect import collect
from trtcache_calibration.lower import Lowering, lower
from trtcache_calibration.prequantized import read_scales
from trtcache_calibration.selection import match_table
from trtcache_calibration.statistics import Statistics
from trtcache_calibration.tables import format_table, parse_table
from trtcache_service.build.tensorrt.calibrator import calibrate_natively
from trtcache_service.build.workbench import Workbench

# A model with its own Q/DQ nodes goes through unchanged, so that its record tells of its layers and its accuracy.
AS_QUANTIZED = LoweringPlan(precision="int8", remainder="fp32", ranges=None, check=None, limits=AccuracyOptions())


class PrecisionSteps:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._store, self._journal = bench.store, bench.journal
        self._table: Table | None = None

    def publish_table(self, plan: CalibrationPlan) -> CalibrationUse:
        """Make the table under the plan's key, if it is not there."""
        self._report("calibrate", 0)
        # Builds that differ only in method, profiles or target wait here for one run of the model.
        with self._store.locks.calibrating(plan.statistics.key if plan.statistics else plan.key):
            table = self._store.tables.get(plan.key)
            was_cached = table is not None
            if table is None:
                table = self._store.tables.publish(plan, *self._make_table(plan))
        self._table = table
        self._journal.write("info", f"{'Reused' if was_cached else 'Published'} the calibration table {plan.key}.")
        match = self._bench.loaded.selection.table
        return table.use(was_cached).model_copy(update={"table_entries": match.entries if match else None})

    def lower(self, plan: LoweringPlan, scratch: Path) -> Lowering:
        model = self._bench.loaded.model
        if plan.check and (node := first_random_node(model)):
            lowered = self._lower(plan.model_copy(update={"check": None}), scratch)
            lowered.warnings[0] = f"The accuracy of this engine is unchecked: node {node!r} makes random numbers."
        else:
            lowered = self._lower(plan, scratch)
        if plan.precision != "int8" and lowered.accuracy.layers == 0:
            require_own_precision(model, plan.precision)
        return lowered

    def _lower(self, plan: LoweringPlan, scratch: Path) -> Lowering:
        table = None
        if self._table and plan.precision == "int8" and not self._bench.loaded.summary.has_int8_qdq:
            # From the published text, so that a fresh table and a reused one give the same engine.
            table = parse_table(self._table.text.decode())
            if self._table.manifest.method == NATIVE:  # it also names tensors of TensorRT's own
                table = match_table(self._bench.loaded.model, table).scales
        ranges = self._statistics(plan.ranges, histograms=False).ranges() if plan.ranges else None
        self._report("lower", 0)
        return lower(
            self._bench.loaded.model,
            precision=plan.precision,
            remainder=plan.remainder,
            table=table,
            ranges=ranges,
            keep_float=self._bench.loaded.keep_float,
            check=self._bench.dataset(plan.check) if plan.check else None,
            limits=plan.limits,
            data_name=plan.check.role if plan.check else "calibration_data",
            weights_dir=self._store.layout.root,
            scratch=scratch,
            on_progress=self._report,
        )

    def _make_table(self, plan: CalibrationPlan) -> tuple[bytes, int | None]:
        """Its text, and how many samples it saw."""
        if plan.native is None:
            scales, samples = self._scales(plan)
            return format_table(scales, plan.method).encode(), samples
        model, dataset = self._bench.loaded.model, self._bench.dataset(plan.native)
        written = calibrate_natively(self._bench.backend, model, dataset, lambda done: self._report("calibrate", done))
        text = written.decode(errors="replace").rstrip("\0\n") + "\n"
        match_table(model, parse_table(text))  # refuses a scale that is not finite
        return text.encode(), dataset.samples

    def _scales(self, plan: CalibrationPlan) -> tuple[dict[str, float], int | None]:
        if plan.statistics:
            statistics = self._statistics(plan.statistics, histograms=True)
            return statistics.scales(plan.method, plan.percentile), statistics.samples
        if plan.method == SCALES_FROM_MODEL:
            return read_scales(self._bench.loaded.model), None
        return self._bench.loaded.supplied_scales, None

    def _statistics(self, plan: StatisticsPlan, *, histograms: bool) -> Statistics:
        """Only those with histograms are stored, as only they serve every use."""
        if (stored := self._store.statistics.get(plan.key)) is not None:
            self._journal.write("info", "Reused the statistics of this data; the model is not run for them.")
            return Statistics.from_bytes(stored)
        statistics = collect(
            self._bench.loaded.model,
            self._store.layout.root,
            self._bench.dataset(plan.feed),
            lambda fraction: self._report("calibrate", fraction),
            histograms=histograms,
        )
        if histograms:
            self._store.statistics.put(plan.key, statistics.to_bytes())
        return statistics

    def _report(self, step: str, fraction: float) -> None:
        self._journal.report(Progress.model_validate({"step": step, "fraction": min(round(fraction, 4), 1)}))
