"""Splits a model into engine parts and ONNX parts, and saves each part as an ONNX file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtcache.errors import UnsupportedOperatorError
from trtcache.options import DEFAULT_MIN_NODES, Profile
from trtcache.parts import PARTITION_BENEFIT, Analysis, NodeFault, Part
from trtcache_calibration.graph.facts import Type
from trtcache_calibration.graph.operators import LOWERABLE, MOVERS, operator
from trtcache_service.build.model.saved_model import save_proto
from trtcache_service.build.partition.analysis import analysis_of
from trtcache_service.build.partition.inner_dims import missing_range_warnings, weight_bytes
from trtcache_service.build.partition.planner import Planner
from trtcache_service.build.partition.ranges import ShapeRanges
from trtcache_service.build.partition.stages import Stage
from trtcache_service.build.partition.support import SupportChecker
from trtcache_service.build.partition.wording import describe_faults, export_advice, faults_as_dicts


@dataclass(frozen=True)
class SavedPart:
    """One part of a split model, with the paths of its ONNX file and external data."""

    part: Part
    model: Path
    external_data: dict[str, Path]  # by external-data location; empty unless the part is over 2 GB


def split(
    support: SupportChecker,
    weights_dir: Path,
    folder: Path,
    *,
    profiles: Sequence[Profile] = (),
    min_nodes: int = DEFAULT_MIN_NODES,
) -> list[SavedPart]:
    """Splits a model and returns its parts in execution order, or an empty list if TensorRT supports all of it.

    Part n is saved in `folder/<n>/`. `profiles` must come from `normalise_profiles`. The model is not changed.
    """
    # If the model parses, skip the trial builds. The real build is a better test, and is needed anyway.
    if support.parses_whole and not support.options.has_failed:
        return []
    analysis = analysis_of(support)
    # The analysis tries only the first profile, so a build may have failed because of a later profile.
    if analysis.supported and not (support.options.has_failed and len(profiles) > 1):
        return []
    facts, ranges = support.facts, _ranges(support, profiles)
    planner = Planner(support, min_nodes, ranges, try_ranges=True)
    stages = planner.plan()
    if analysis.supported and not (planner.stranded or support.unsupported):
        return []
    too_few = f"its group has fewer than {min_nodes} nodes (partition_min_nodes)"
    parts = [
        Part(
            **dict(stage.cut.group(facts, planner.copied)),
            index=index,
            weight_bytes=weight_bytes(stage.cut.weights),
            kind="engine" if stage.is_engine else "onnx",
            reasons=[] if stage.is_engine else _reasons(stage, support, planner, too_few),
            profiles=ranges.profiles(stage.cut.inputs, planner.shape_inputs[stage]) or [] if stage.is_engine else [],
        )
        for index, stage in enumerate(stages)
    ]
    if not any(stage.is_engine for stage in stages):
        has_small_group = any(stage.is_engine for stage in Planner(support, 1, ranges).plan())
        raise _no_engine([fault for part in parts for fault in part.reasons], analysis, has_small_group)
    sized = support.build_check.trial_models.facts
    support.split_warnings += missing_range_warnings(support.cutter, sized, planner.stranded)
    saved = []
    for part, stage in zip(parts, stages, strict=True):
        path, *data = save_proto(support.cutter.proto(stage.cut, facts), weights_dir, folder / str(part.index))
        saved.append(SavedPart(part, path, {file.name: file for file in data}))
    return saved


def partition_remedy(support: SupportChecker, profiles: Sequence[Profile]) -> str | None:
    """Returns advice on the options that would partition an analysed model, or None if no part can be an engine."""
    ranges = _ranges(support, profiles)
    for min_nodes in (DEFAULT_MIN_NODES, 1):
        if engines := [stage for stage in Planner(support, min_nodes, ranges).plan() if stage.is_engine]:
            changes = [] if min_nodes == DEFAULT_MIN_NODES else ["partition_min_nodes 1"]
            if support.options.precision and not any(_can_be_cast(support, stage) for stage in engines):
                changes.append("precision fp32")
            others = f", with {' and '.join(changes)}," if changes else ""
            return f"`partition`{others} {PARTITION_BENEFIT}"
    return None


def _can_be_cast(support: SupportChecker, stage: Stage) -> bool:
    """Returns whether a stage has a layer that can run in FP16 or BF16. A 16-bit request needs one such stage."""
    for node in stage.cut.nodes:
        types = {support.facts[value].dtype for value in node.outputs}
        if types & {Type.FLOAT16, Type.BFLOAT16} or (Type.FLOAT in types and operator(node) in LOWERABLE - MOVERS):
            return True
    return False


def _ranges(support: SupportChecker, profiles: Sequence[Profile]) -> ShapeRanges:
    """Returns the shape ranges for `profiles`, and adds to `support.facts` any rank that only the profiles reveal."""
    facts = support.facts
    ranges = ShapeRanges(support.inference, facts, profiles, support.build_check.trial_models.inner)
    for value, fact in facts.items():
        if fact.dtype and fact.shape is None and (rank := ranges.rank(value)) is not None:
            facts[value] = fact._replace(shape=(None,) * rank)
    return ranges


def _reasons(stage: Stage, support: SupportChecker, planner: Planner, too_few: str) -> list[NodeFault]:
    """Returns, for each node of an ONNX stage, the reason that it is not in an engine."""
    own = (node for node in stage.cut.nodes if node not in planner.copied)
    return support.faults({it: support.unsupported.get(it) or planner.stranded.get(it, too_few) for it in own})


def _no_engine(faults: list[NodeFault], analysis: Analysis, has_small_group: bool) -> UnsupportedOperatorError:
    unsupported = {fault.node: fault for fault in analysis.unsupported}
    nodes = describe_faults([unsupported.get(fault.node, fault) for fault in faults])
    remedies = ["Set partition_min_nodes to 1."] if has_small_group else []
    if analysis.unsupported:
        remedies.append(export_advice(analysis.unsupported, is_only_remedy=not remedies))
    return UnsupportedOperatorError(
        " ".join([f"No part of this model can be an engine: {nodes or 'it has no nodes'}.", *remedies]),
        nodes=faults_as_dicts(analysis.unsupported),
    )
