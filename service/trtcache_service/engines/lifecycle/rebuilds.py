"""Building engines again from their kept sources, for the present TensorRT or for another GPU.

Rebuilding an alias keeps no state of its own. Each call finds or starts the builds, and the call that finds them all
ended adds one revision. So an interrupted rebuild is finished by asking again.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from trtcache.aliases import MAX_ENGINES, WHOLE, AliasedEngine, Revision, alias_name
from trtcache.capabilities import numbers, title
from trtcache.errors import (
    BlobMissingError,
    InvalidOptionsError,
    NotFoundError,
    NotReadyError,
    PreconditionFailedError,
    QueueFullError,
    SourceNotKeptError,
    TargetUnavailableError,
    TrtcacheError,
    listed,
)
from trtcache.lifecycle import AliasRebuild, AliasRebuildRequest, RebuiltEngine
from trtcache.options import Options
from trtcache.record import Failure, Record
from trtcache.request import BuildRequest, validate
from trtcache.section import Section, lower_case
from trtcache.store.manifests import EngineManifest
from trtcache.store.store import Store
from trtcache.target import choose, options_selecting
from trtcache_service.engines.admission import Admission
from trtcache_service.engines.aliases.service import AliasService, checked_message, keys_in
from trtcache_service.engines.files import Files
from trtcache_service.engines.lifecycle.kept_sources import files_gone, kept_request, source_request
from trtcache_service.engines.submit_result import SubmitResult
from trtcache_service.jobs.interface import Builders
from trtcache_service.tokens import require_alias_right

_NOT_REPEATED = ("debug", "use_static_engine")  # A rebuild does not take these options from the first request.
_HARDWARE = {"gpu", "compute_capability"}


class Rebuilds:
    def __init__(
        self,
        store: Store,
        files: Files,
        builders: Builders,
        admission: Admission,
        aliases: AliasService,
        read_record: Callable[[str], Record],
    ) -> None:
        self._store = store
        self._files = files
        self._builders = builders
        self._admission = admission
        self._aliases = aliases
        self._read_record = read_record

    def engine(self, key: str, options: Mapping[str, Any], *, dry_run: bool = False) -> SubmitResult[Record]:
        """Submit an entry's request again, with `options` in place of its own."""
        kept_request(self._store, entry := self._entry(key))
        return self._submit(entry, options, dry_run=dry_run)

    def alias(self, name: str, asked: AliasRebuildRequest, *, dry_run: bool = False) -> AliasRebuild:
        """Start what an alias lacks for the wanted target. Once all has ended, add the new engines beside the old."""
        require_alias_right(name := alias_name(name))
        message = checked_message(asked.message)
        while True:
            present = self._aliases.current(name)
            result = AliasRebuild(name=name, status="unchanged", revision=present.revision)
            for member, engines in present.by_member.items():
                taken = {engine.slot: engine.key for engine in engines}
                # If several engines lead to one target, the engine of the newest TensorRT decides what is built.
                for engine in sorted(engines, key=lambda it: numbers(it.target.version), reverse=True):
                    outcome = self._advance(engine, taken, asked, result.started, dry_run=dry_run)
                    result.engines.append(outcome.model_copy(update={"member": member or None}))
            _fail_with_their_cover(result.engines)
            current = [it.key for it in result.engines if it.status == "current"]
            result.warnings = self._aliases.source_warnings(current)  # These would fail in the next upgrade.
            if dry_run:
                return result
            if any(it.status in ("queued", "building") for it in result.engines):
                return result.model_copy(update={"status": "building"})
            with suppress(PreconditionFailedError):  # The alias has moved, so its new engines are looked at.
                return self._add(present, result, message)

    def _advance(
        self,
        old: AliasedEngine,
        taken: dict[str, str],
        asked: AliasRebuildRequest,
        started: list[str],
        *,
        dry_run: bool,
    ) -> RebuiltEngine:
        """Find or start the rebuild of one engine, and say how it stands.

        `taken` maps each slot that the member has an engine for to that engine's key. The new key is added to `taken`
        and to `started`.
        """
        options = {"target": asked.target.model_dump(exclude_unset=True)}
        outcome = RebuiltEngine(key=old.key, status="failed")
        try:
            try:
                record = self._submit(entry := self._entry(old.key), options, dry_run=True).record
            except (SourceNotKeptError, NotFoundError):
                likely = self._likely_engine(old, options["target"])
                if (holder := taken.get(likely.slot) if likely else None) is None:
                    outcome.target = likely.target if likely else None
                    raise
                return _filled(old, holder)
            new = AliasedEngine(
                key=record.key, target=record.target, min_compute_capability=record.min_compute_capability
            )
            # A damaged engine is built again under its own key, and the alias then needs the new digest.
            has_new_bytes = record.engine and old.sha256 not in (None, record.engine.sha256)
            is_replaced = record.key == old.key and (record.status != "ready" or has_new_bytes)
            if new.slot in taken and not is_replaced:
                return _filled(old, taken[new.slot])
            taken[new.slot] = outcome.new_key = record.key
            outcome.target = record.target
            if record.key in asked.started:
                started.append(record.key)
                record = self._read_record(record.key)
            elif not dry_run:
                record = self._submit(entry, options, dry_run=False).record
                started.append(record.key)
            record.raise_if_failed()
            if record.status == "absent" and not dry_run:
                raise NotReadyError(f"A part of {record.key} was evicted after its build. Make room, and retry.")
            return outcome.model_copy(update={"status": record.status})
        except QueueFullError:  # The next call tries again.
            return outcome.model_copy(update={"status": "queued"})
        except TrtcacheError as error:
            return outcome.model_copy(update={"error": Failure.of(error)})

    def _add(self, present: Revision, result: AliasRebuild, message: str | None) -> AliasRebuild:
        _hold_back_incomplete(present, result)
        keys = keys_in(present)
        added = [it for it in result.engines if it.status == "ready" and not it.error]
        for engine in added:
            keys[engine.member or WHOLE].append(engine.new_key or "")
        if not added:
            return result
        if (count := sum(len(set(own)) for own in keys.values())) > MAX_ENGINES:
            raise InvalidOptionsError(
                f"The alias {result.name} would have {count} engines, and the limit is {MAX_ENGINES}. Set it without "
                "the engines that no machine needs, and rebuild it again."
            )
        targets = dict.fromkeys(title(it.target.backend, it.target.version) for it in added if it.target)
        message = message or f"Rebuilt with {listed(targets)}"
        _, result.warnings = self._aliases.move(result.name, lambda _: keys, present.revision, message)
        for engine in added:
            engine.status = "added"
        return result.model_copy(update={"status": "moved", "revision": self._aliases.current(result.name).revision})

    def _entry(self, key: str) -> EngineManifest:
        return self._store.entries.get(key) or self._store.sources.set_aside(key) or self._files.manifest(key)

    def _submit(self, entry: EngineManifest, overrides: Mapping[str, Any], *, dry_run: bool) -> SubmitResult[Record]:
        source_request(entry)
        assert entry.source is not None
        stored, names = entry.source.in_use.request, entry.source.in_use.names
        own = {name: it for name, it in stored.get("options", {}).items() if name not in _NOT_REPEATED}
        options = _overridden(own | {"labels": self._store.entries.labels(entry.key)}, overrides)

        def submit(options: dict[str, Any]) -> SubmitResult[Record]:
            request = validate(BuildRequest, stored | {"options": options})
            try:
                return self._admission.submit(request, {}, dry_run=dry_run, names=names)
            except BlobMissingError as error:
                raise files_gone(entry, error.extra["missing"]) from None

        try:
            return submit(options)
        except TargetUnavailableError:
            # The request may have left the choice to a service that has since gained other backends or GPUs.
            target = options["target"]
            earlier = entry.spec.engine_target.model_dump(include={"backend", "gpu", "platform"}, exclude_none=True)
            earlier = {
                name: it for name, it in earlier.items() if name != "gpu" or not target.get("compute_capability")
            }
            with suppress(TargetUnavailableError):
                return submit(options | {"target": earlier | {name: it for name, it in target.items() if it}})
            raise

    def _likely_engine(self, old: AliasedEngine, overrides: dict[str, Any]) -> AliasedEngine | None:
        """An engine that has no source, with the target that a rebuild would give it. None if that is not known."""
        own = options_selecting(old.target).model_dump(exclude_defaults=True)
        with suppress(TrtcacheError):
            options = validate(Options, _overridden({"target": own}, {"target": overrides}))
            return old.model_copy(update={"target": choose(self._builders.targets_for(options), options.target).target})
        return None


def _filled(old: AliasedEngine, holder: str) -> RebuiltEngine:
    return RebuiltEngine(key=old.key, new_key=holder, status="current" if holder == old.key else "covered")


def _fail_with_their_cover(engines: list[RebuiltEngine]) -> None:
    """An engine that was left to another engine's rebuild has failed if that rebuild has."""
    failed = {it.new_key: it for it in engines if it.error and it.new_key}
    for engine in engines:
        if engine.status == "covered" and (cover := failed.get(engine.new_key or "")):
            engine.status, engine.error, engine.target = "failed", cover.error, cover.target


def _overridden(own: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides to a request's options, field by field. The TensorRT version that it named no longer counts."""
    target = {name: it for name, it in own.get("target", {}).items() if name != "version"}
    merged = own | {"target": target}
    for given, value in overrides.items():
        field = Options.model_fields.get(name := given.strip().lower())
        if isinstance(value, dict) and field and isinstance(field.default, Section):
            value, before = {lower_case(inner): it for inner, it in value.items()}, merged.get(name, {})
            if name == "target" and _HARDWARE & value.keys():  # Either field names the whole GPU.
                before = {inner: it for inner, it in before.items() if inner not in _HARDWARE}
            merged[name] = before | value
        else:
            merged[name] = merged[name] | value if name == "labels" and isinstance(value, dict) else value
    return merged


def _hold_back_incomplete(present: Revision, result: AliasRebuild) -> None:
    """Members move together, so an engine is not added while another member has failed to get its target."""
    served = {it.member for it in result.engines if it.status in ("current", "covered", "ready")}
    for engine in (it for it in result.engines if it.status == "ready"):
        same_target = [it for it in result.engines if it.target == engine.target]
        failed = {it.member for it in same_target} - {it.member for it in same_target if it.status != "failed"}
        if lacking := [member for member in present.members if member in failed or member not in served]:
            detail = f"It is built, but not added, because the member {listed(sorted(lacking))} could not be rebuilt."
            engine.error = Failure.of(NotReadyError(detail))
