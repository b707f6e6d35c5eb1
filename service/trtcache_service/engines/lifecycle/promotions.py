"""Moving an alias only if its new engines behave like the present ones.

A promotion keeps no state of its own. Its comparisons are cached jobs, so each attempt finds or starts them, and the
attempt that finds them all finished judges them and moves the alias.
"""

from trtcache.aliases import Revision, alias_name, member_name
from trtcache.errors import (
    AccuracyNotMetError,
    InterfaceChangedError,
    InvalidCalibrationError,
    InvalidOptionsError,
    NotFoundError,
    PreconditionFailedError,
    listed,
)
from trtcache.lifecycle import (
    ComparisonRecord,
    ComparisonRequest,
    Promotion,
    PromotionRequest,
    describe_constant_outputs,
)
from trtcache.store.operations.references import ExpectedState
from trtcache_service.engines.aliases.interfaces import dropped_targets, replacements, revision_changes
from trtcache_service.engines.aliases.service import AliasService, checked_message, keys_by_member
from trtcache_service.engines.files import Files
from trtcache_service.engines.lifecycle.kept_sources import source_request
from trtcache_service.engines.lifecycle.output_comparisons import OutputComparisons
from trtcache_service.tokens import require_alias_right

_UNCHECKED = "To move it without the check, set it."


class Promotions:
    def __init__(self, aliases: AliasService, files: Files, comparisons: OutputComparisons) -> None:
        self._aliases = aliases
        self._files = files
        self._comparisons = comparisons

    def attempt(self, name: str, asked: PromotionRequest, expected: ExpectedState = None) -> Promotion:
        require_alias_right(name := alias_name(name))
        keys, message = keys_by_member(asked.alias_keys()), checked_message(asked.message)
        present, candidate = self._present(name, expected), self._aliases.draft(keys)
        for _, *pair in replacements(present, candidate):
            for engine in pair:  # An import may have no info, but the reason to report is that it has no source.
                source_request(self._files.manifest(engine.key))
        if changes := revision_changes(self._files, present, candidate, report_unknown=True):
            raise InterfaceChangedError(f"The alias {name} stays. {' '.join(changes)} {_UNCHECKED}", changes=changes)
        comparisons = [self._comparisons.submit(it).record for it in _requests(present, candidate, asked)]
        if any(comparison.is_active for comparison in comparisons):
            return Promotion(status="comparing", comparisons=comparisons)
        if constant := next((it for it in comparisons if it.is_constant), None):
            raise InvalidCalibrationError(
                f"The alias {name} stays. {describe_constant_outputs(constant.keys[0])} "
                f"Give samples of real inputs. {_UNCHECKED}"
            )
        if missed := [f"{it.summary()}; {listed(found, '; ')}." for it in comparisons if (found := _misses(it, asked))]:
            raise AccuracyNotMetError(
                f"The alias {name} stays. {listed(missed, ' ')} Both graphs were simulated on the CPU. If the change "
                "is intended, lower the limit.",
                cosine=min((it.cosine for it in comparisons if it.cosine is not None), default=None),
                top1_agreement=min(
                    (it.top1_agreement for it in comparisons if it.top1_agreement is not None), default=None
                ),
                comparisons=[it.model_dump(mode="json") for it in comparisons],
            )
        # The figures hold only against this revision, so the move fails if another has come since.
        _, warnings = self._aliases.move(name, lambda _: keys, present.revision, message)
        warnings += [text for it in comparisons for text in it.warnings] + list(dropped_targets(present, candidate))
        alias = self._aliases.get(name).model_copy(update={"warnings": warnings})
        return Promotion(status="promoted", comparisons=comparisons, alias=alias)

    def _present(self, name: str, expected: ExpectedState) -> Revision:
        try:
            present = self._aliases.current(name)
        except NotFoundError:
            raise NotFoundError(f"There is no alias {name}, so there is nothing to compare with. Set it.") from None
        if expected not in (None, "present", present.revision):
            raise PreconditionFailedError(
                f"The alias {name} is at revision {present.revision}. Look at it again before you move it."
            )
        return present


def _requests(present: Revision, candidate: Revision, asked: PromotionRequest) -> list[ComparisonRequest]:
    data = {member_name(member): digest for member, digest in asked.member_data.items()}
    if unknown := sorted(data.keys() - candidate.members.keys()):
        raise InvalidOptionsError(f"There is data for {listed(unknown)}, which is not a member. Check the name.")
    requests = []
    for member, old, new in replacements(present, candidate):
        if (digest := data.get(member, asked.validation_data)) is None:
            raise InvalidOptionsError(f"There is no data on which to compare {member or 'them'}. Give validation_data.")
        requests.append(
            ComparisonRequest(key=old.key, other=new.key, validation_data=digest, preprocess=asked.preprocess)
        )
    return requests


def _misses(comparison: ComparisonRecord, limits: PromotionRequest) -> list[str]:
    """A phrase for each limit that is missed. A limit that cannot be applied is missed too."""
    if comparison.cosine is None and comparison.top1_agreement is None:
        return ["no output holds numbers to compare"]
    least_agreement, option = limits.min_top1_agreement, "min_top1_agreement"
    if least_agreement is not None and comparison.top1_agreement is None:
        return ["min_top1_agreement cannot be applied, as no output has one vector of scores for each sample"]
    if least_agreement is None and comparison.cosine is None:  # A model that gives only labels must not go unjudged.
        least_agreement, option = limits.min_cosine, "min_cosine"
    missed = []
    for output in comparison.outputs:
        if output.cosine is not None and output.cosine < limits.min_cosine:
            missed.append(
                f"output {output.name!r} has cosine {output.cosine:.6g}, below min_cosine {limits.min_cosine:g}"
            )
        if least_agreement is not None and (share := output.top1_agreement) is not None and share < least_agreement:
            missed.append(f"output {output.name!r} has top-1 agreement {share:.6g}, below {option} {least_agreement:g}")
    return missed
