"""Reports which nodes of a model TensorRT supports, and which groups of nodes could become engines."""

from trtcache.parts import Analysis, NodeFault
from trtcache_service.build.partition.cutting import Cut
from trtcache_service.build.partition.planner import Planner
from trtcache_service.build.partition.stages import copied_nodes
from trtcache_service.build.partition.support import SupportChecker


def analysis_of(support: SupportChecker) -> Analysis:
    """Returns a model's unsupported nodes and its groups of supported nodes, without changing the model."""
    node_count = len(support.cutter.positions)
    if support.parses_whole:
        graph = support.cutter.model.graph
        whole = Cut(tuple(graph), (), tuple(support.inference.inputs), tuple(graph.outputs))
        copied = copied_nodes(support.cutter, support.facts, ())
        if support.check_build(whole, copied, has_failed=support.options.has_failed):
            groups = [whole.group(support.facts, copied)]
            return Analysis(supported=True, node_count=node_count, unsupported=[], stranded=[], groups=groups)
    planner = Planner(support, min_nodes=1)
    stages = planner.plan()
    # Stranded nodes are in no group, so TensorRT has not yet parsed them with their real operands.
    for node in planner.stranded:
        support.check_alone(node, planner.copied)
    support.check_subgraphs(planner.copied)
    support.check_ungrouped_node()
    stranded = {node: reason for node, reason in planner.stranded.items() if node not in support.unsupported}
    return Analysis(
        supported=False,
        node_count=node_count,
        unsupported=[_with_hint(support, fault) for fault in support.faults(support.unsupported)],
        stranded=support.faults(stranded),
        groups=[stage.cut.group(support.facts, planner.copied) for stage in stages if stage.is_engine],
        warnings=support.warnings,
    )


def _with_hint(support: SupportChecker, fault: NodeFault) -> NodeFault:
    """Adds to a fault's reason that the node builds in FP16, if a trial build showed so."""
    if support.node_named(fault.node) not in support.build_check.builds_in_fp16:
        return fault
    return fault.model_copy(update={"reason": f"{fault.reason}; cast to fp16, this node builds"})
