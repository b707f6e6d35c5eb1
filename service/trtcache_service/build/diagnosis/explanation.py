"""Explains a failed build by finding the node, input or option at fault, and a remedy that a trial build confirms.

This runs only after a failure. Trial builds run in child processes, so a crash of TensorRT can be explained too.
"""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from trtcache.capabilities import numbers
from trtcache.errors import (
    BuilderCrashedError,
    BuildFailedError,
    BuildTimeoutError,
    InvalidModelError,
    InvalidOptionsError,
    OutOfMemoryError,
    TrtcacheError,
    UnsupportedOperatorError,
    listed,
)
from trtcache.io_formats import EVERY_TENSOR
from trtcache.options import Profile
from trtcache.parts import NodeFault
from trtcache_calibration.graph.facts import Fact
from trtcache_service.build.diagnosis.remedies import Remedies
from trtcache_service.build.partition.analysis import analysis_of
from trtcache_service.build.partition.build_check import CheckOptions, ShapeMismatch, first_failing
from trtcache_service.build.partition.split import partition_remedy
from trtcache_service.build.partition.stages import copied_nodes
from trtcache_service.build.partition.support import SupportChecker
from trtcache_service.build.partition.wording import describe_faults, export_advice, faults_as_dicts
from trtcache_service.build.steps.context import BuildContext
from trtcache_service.build.steps.partitioning import check_options
from trtcache_service.build.tensorrt import messages
from trtcache_service.build.tensorrt.failures import NotBuiltError
from trtcache_service.build.tensorrt.trial_process import BuildSettings
from trtcache_service.build.tensorrt.trials import CRASHES

TRIAL_SECONDS = 300  # total for all the trial builds that explain one failure

_FORMATS = ("input_formats", "output_formats")


def explain(context: BuildContext, failure: NotBuiltError, model: ir.Model | None) -> TrtcacheError:
    """Returns the most specific error that trial builds can establish for a failed build.

    `model` is the model that TensorRT was given, after any precision conversion, or None if the job failed earlier.
    """
    explanation = _Diagnosis(context, failure, model)
    with context.trials.time_limit(TRIAL_SECONDS), explanation.best_effort():
        explanation.run()
    return explanation.error


def as_unconfirmed(error: TrtcacheError) -> TrtcacheError:
    """Turns InvalidModelError into BuildFailedError, for use until ONNX Runtime confirms that the model is invalid."""
    return BuildFailedError(error.detail) if isinstance(error, InvalidModelError) else error


class _Diagnosis:
    """Searches for the cause of a failed build.

    Each step replaces `error` with a more specific one, so the best result so far is available when the time runs out.
    """

    def __init__(self, context: BuildContext, failure: NotBuiltError, model: ir.Model | None) -> None:
        self._context = context
        self._spec = context.job.spec
        self._failure = failure
        self._has_reached_tensorrt = model is not None
        self._model = model or context.loaded.model
        self._remedies = Remedies(context, self._model)
        self._is_crash = isinstance(failure.error, BuilderCrashedError)
        # The first sentence of a crash's message names the signal.
        ending = f"{failure.error.detail.partition('.')[0]}."
        self._quote = f" {ending}" if self._is_crash else f" TensorRT says: {failure.tensorrt_said}"
        self.error = as_unconfirmed(failure.error)

    @contextmanager
    def best_effort(self) -> Iterator[None]:
        """Logs and suppresses any error in the block, so that the explanation found so far is kept."""
        try:
            yield
        except (BuildTimeoutError, OutOfMemoryError) as error:
            self._context.log.write("warning", f"The search for the cause was stopped. {error.detail}")
        except Exception:  # A failure of the search must not hide the job's own error.
            self._context.log.write("error", f"The search for the cause failed. {traceback.format_exc()}")

    def run(self) -> None:
        if isinstance(self.error, OutOfMemoryError) and self._spec.builder.workspace_mib is None:
            return
        if isinstance(self._failure.error, InvalidModelError) and self._onnxruntime_error:
            cause = self._failure.error.detail
            advice = f" ONNX Runtime refuses the model too, so export it again. It says: {self._onnxruntime_error}"
            self.error = InvalidModelError(cause + advice if self._has_reached_tensorrt else cause)
        elif not self._blame_nodes() and self._has_reached_tensorrt:
            self._blame_options()

    @cached_property
    def _onnxruntime_error(self) -> str | None:
        """ONNX Runtime's reason for rejecting the model, or None if it accepts the model."""
        objection = self._context.trials.runtime_objection(ir.to_proto(self._context.loaded.model))
        return objection and f"{messages.gist(objection.split(' : ', 3)[-1])}."

    def _blame_nodes(self) -> bool:
        """Looks for nodes that TensorRT cannot build. If there are any, it sets `error` and returns True.

        The trials use the default builder options and target, so any failure is caused by the model itself.
        """
        original = self._context.loaded.model
        is_lowered = self._model is not original
        options = check_options(self._context, has_failed=self._has_reached_tensorrt and not is_lowered)
        if self._blame_nodes_of(original, options):
            return True
        lowered = replace(options, precision=None, has_failed=True)
        return is_lowered and self._blame_nodes_of(self._model, lowered)

    def _blame_nodes_of(self, model: ir.Model, options: CheckOptions) -> bool:
        for index, profile in enumerate(self._spec.profiles or [{}]):
            support = SupportChecker(self._context.trials, model, replace(options, profile=profile))
            analysis_of(support)
            found = support.faults(support.unsupported)
            # Report the unsupported node inside an If or a Loop, and not the If or Loop itself.
            holders = {fault.within for fault in found}
            faults = [fault for fault in found if fault.node not in holders]
            mismatch = (
                support.as_shape_mismatch(faults[0]) if faults else next(iter(support.build_check.mismatches), None)
            )
            if mismatch:
                self.error = self._mismatch_error(support, mismatch, index, {} if faults else profile)
            elif faults:
                self._blame_unsupported(support, faults)
            if mismatch or faults:
                return True
        return False

    def _blame_unsupported(self, support: SupportChecker, faults: list[NodeFault]) -> None:
        """Sets `error` to list the unsupported nodes, and adds each remedy once a trial has confirmed it."""
        is_original = support.cutter.model is self._context.loaded.model
        faults = faults if is_original else self._as_users_nodes(support, faults)
        lowering = self._spec.lowering
        opening = "TensorRT" if is_original or not lowering else f"In {lowering.precision.upper()}, TensorRT"
        cause = f"{opening} cannot build the {describe_faults(faults)}."
        kind = BuilderCrashedError if self._is_crash else UnsupportedOperatorError
        remedies: list[str] = []

        def update() -> None:
            sentences = [cause, *remedies, export_advice(faults, is_only_remedy=not remedies)]
            self.error = kind(
                " ".join(sentences) + (self._quote if self._is_crash else ""), nodes=faults_as_dicts(faults)
            )

        update()
        if any(fault.reason == CRASHES for fault in faults) and self._onnxruntime_error:
            advice = f"ONNX Runtime refuses the model, so export it again. It says: {self._onnxruntime_error}"
            self.error = kind(f"{cause} {advice}{self._quote if self._is_crash else ''}", nodes=faults_as_dicts(faults))
            return
        in_fp16 = {node.name for node in support.build_check.builds_in_fp16}
        # A crash depends on a node's neighbours, so only a trial of the whole model rules another precision out.
        if not is_original or all(fault.node in in_fp16 or fault.reason == CRASHES for fault in faults):
            remedies += filter(None, [self._remedies.precision([] if is_original else [it.node for it in faults])])
            update()
        if is_original and not self._spec.min_part_nodes:
            # If a profile does not fit the model, partitioning would fail too and is not suggested.
            with suppress(InvalidOptionsError):
                if words := partition_remedy(support, self._spec.profiles):
                    remedies.append(f"{'Or set' if remedies else 'Set'} {words}.")
            update()

    def _as_users_nodes(self, support: SupportChecker, faults: Sequence[NodeFault]) -> list[NodeFault]:
        """Rewrites faults found after precision conversion so that they name nodes of the original model."""
        found = {}
        for fault in faults:
            node = self._users_node(support.node_named(fault.node))
            found[node.name] = fault.model_copy(update={"node": node.name, "operator": node.op_type})
        return list(found.values())

    def _users_node(self, node: ir.Node) -> ir.Node:
        """Maps a Cast or Q/DQ node that precision conversion added to the nearest node of the user's original model."""
        for neighbours in (ir.Node.successors, ir.Node.predecessors):
            found = node
            while found.name not in self._users_names and (following := neighbours(found)):
                found = following[0]
            if found.name in self._users_names:
                return found
        return node

    @cached_property
    def _users_names(self) -> set[str | None]:
        return {node.name for node in self._context.loaded.model.graph.all_nodes()}

    def _mismatch_error(
        self, support: SupportChecker, mismatch: ShapeMismatch, index: int, profile: Profile
    ) -> TrtcacheError:
        """Returns the error for a node that cannot run on the shapes of its operands.

        `profile` is empty if the model itself fixes the shapes, so that no profile is to blame.
        """
        node, facts = mismatch.node, support.build_check.trial_models.facts
        operands = [_describe_operand(value, facts.get(value, Fact())) for value in node.inputs if value is not None]
        cause = f"the {node.op_type} node {node.name!r} gets {listed(operands, ' and ')}, which it cannot run on"
        quote = f"TensorRT says: {mismatch.reason}."
        sources = support.cutter.gather([node], support.cutter.positions).inputs
        if given := [f"{it.name!r} at {profile[it.name].optimum}" for it in sources if it.name in profile]:
            return InvalidOptionsError(
                f"profiles[{index}] does not fit the model. With input {listed(given, ' and ')}, {cause}. Give shapes "
                f"that the model can run at. {quote}"
            )
        return BuildFailedError(
            f"At the shapes that the model fixes, {cause}. Export the model with inputs that it can run at. {quote}"
        )

    def _blame_options(self) -> None:
        """Sets `error` to name the builder option, compute capability or profile range that makes the build fail."""
        remedies = self._remedies
        # The failure is not reproducible, so trial builds cannot find its cause.
        if remedies.fault(remedies.asked) is None:
            return
        kind = type(self.error)
        if names := remedies.builder_options():
            self.error = self._builder_options_error(names)
        elif lowest := remedies.lowest_compute_capability():
            named = self._spec.engine_target.compute_capability
            too_old = listed(it for it in named if numbers(it) < numbers(lowest))
            remedy = f"It builds for {lowest} and later, so name only those in target.compute_capability."
            self.error = kind(
                f"TensorRT cannot build the model for compute capability {too_old}. {remedy}{self._quote}"
            )
            cause = f"TensorRT cannot build {self._first_failing_node()} for compute capability {too_old}."
            self.error = kind(f"{cause} {remedy}{self._quote}")
            if precision := remedies.precision():
                self.error = kind(f"{cause} {remedy} {precision.removesuffix('.')} for {too_old} too.{self._quote}")
        elif remedies.builds_at_fixed_sizes():
            self.error = InvalidOptionsError(
                f"TensorRT cannot build {self._first_failing_node()} for the whole range of the profiles. The model "
                f"builds with each min and max set to the opt, so narrow the ranges.{self._quote}"
            )
        else:
            cause = f"TensorRT {'crashes on' if self._is_crash else 'cannot build'} {self._first_failing_node()}."
            self.error = kind(
                f"{cause} The options that were tried do not help, so the model has to change.{self._quote}"
            )
            if precision := remedies.precision():
                self.error = kind(f"{cause} {precision}{self._quote}")

    def _builder_options_error(self, names: list[str]) -> TrtcacheError:
        builder, kind = self._spec.builder, type(self.error)
        if names == ["workspace_mib"]:
            subject = self._first_failing_node() if builder.workspace_mib else "the model"
            return kind(
                f"builder.workspace_mib is {builder.workspace_mib}, which is too little for {subject}. The model "
                f"builds without that option, so raise it or leave it out.{self._quote}"
            )
        if len(names) == 1 and names[0] in _FORMATS:
            formats = listed(
                f"{'every tensor' if tensor == EVERY_TENSOR else repr(tensor)} the format {text}"
                for tensor, text in getattr(builder, names[0]).items()
            )
            return InvalidOptionsError(
                f"A format does not fit its tensor: builder.{names[0]} gives {formats}. The model builds without that "
                f"option. Most layouts take only fp16 or int8, and three axes or more.{self._quote}"
            )
        options = listed(f"builder.{name} set to {getattr(builder, name)}" for name in names)
        return kind(
            f"TensorRT {'crashes on' if self._is_crash else 'cannot build'} the model with {options}. It builds "
            f"without, so leave {'that' if len(names) == 1 else 'those'} out.{self._quote}"
        )

    def _first_failing_node(self) -> str:
        """Describes the node at which the build starts to fail, or returns "the model" if none is found.

        It bisects over prefixes of the node list, and builds each prefix with the request's own settings.
        """
        support = SupportChecker(self._context.trials, self._model, check_options(self._context))
        cutter, asked = support.cutter, self._remedies.asked
        copied = copied_nodes(cutter, support.facts, ())
        nodes = [node for node in self._model.graph if node not in copied]
        settings = BuildSettings(asked.target, asked.builder, asked.profiles)

        def fails(last: int) -> bool:
            cut = cutter.with_unused_as_outputs(cutter.gather(nodes[: last + 1], copied))
            facts = {value: Fact(support.facts[value].dtype) for value in cut.outputs}
            proto = cutter.proto(cut, facts | {value: Fact.declared(value) for value in cut.inputs})
            return self._context.trials.build(proto, settings) is not None

        with self.best_effort():
            if nodes and ((place := first_failing(len(nodes), fails)) < len(nodes) - 1 or fails(place)):
                node = self._users_node(nodes[place])
                return f"the {node.op_type} node {node.name!r}"
        return "the model"


def _describe_operand(value: ir.Value, fact: Fact) -> str:
    if (elements := fact.elements()) is not None and fact.data is not None:
        return f"{value.name!r} with the values {list(elements)}"
    return f"{value.name!r} of shape {list(fact.shape)}" if fact.shape is not None else repr(value.name)
