"""Checks that a store's models can be used frozen: to label new images without learning."""

from collections.abc import Sequence

from findling.pipeline.registry import METHODS, load_method
from findling.pipeline.runner.run import Run
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.protocol import Stage
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.records import RunRecord, StageProgress
from findling.storage_schemas.store import Store
from findling.storage_schemas.units import Unit, copy_unit

MARK = {"frozen": "models"}
"""Added to the inputs of a stage that skipped its learning, so that an unfrozen run redoes it."""

_RELEARN = "Learn the models again with `findling resume --no-frozen`."


def refuse_method(method: str) -> None:
    def can_freeze(name: str) -> bool:
        stages = load_method(name).stages()
        return all(
            stage.supports_inference for stage in stages if stage.name in ("objects", "categories")
        )

    if not can_freeze(method):
        raise UsageError(
            f"--method {method} cannot be frozen: it finds objects by comparing the images with "
            "each other, and has no model for a new one.",
            f"Leave it unfrozen, or use --method {' or '.join(filter(can_freeze, METHODS))}.",
        )


def was_frozen(store: Store, last_stage: StageProgress) -> bool:
    """Tell from the last stage's manifest whether a store that has lost its record was frozen."""
    manifest = store.find_manifest(last_stage)
    return manifest is not None and MARK.items() <= (manifest.inputs or {}).items()


def lost_model(stage: str) -> FindlingError:
    return FindlingError(f"What the {stage} stage learnt is damaged, or missing.", _RELEARN)


def refuse_unusable_models(store: Store, stages: Sequence[Stage], record: RunRecord | None) -> None:
    if record is None:
        raise UsageError(
            f"--frozen needs a finished store, and there is none at {store.url}.",
            "Check the path, or run `findling discover` without --frozen first.",
        )
    refuse_method(record.method)
    if not record.learnt_with:
        raise UsageError(
            f"{store.url} has not finished learning its models, so they cannot be frozen.",
            "Finish that with `findling resume` first.",
        )
    changed = [s.name for s in stages if record.learnt_with.get(s.name) != s.fingerprint]
    if changed:
        raise UsageError(
            f"The stored models were learnt with other settings of {', '.join(changed)}, "
            "or by another release of findling.",
            f"Give the same settings. Otherwise: {_RELEARN[0].lower()}{_RELEARN[1:]}",
        )
    damaged = {failure.unit for failure in record.failures if failure.damaged}
    for stage in stages:
        if stage.supports_inference or not stage.backed_up:
            continue
        manifest = store.backup.find_manifest(stage.planned()) or store.find_manifest(
            stage.planned()
        )
        if manifest is None or manifest.inputs is None:
            raise lost_model(stage.name)
        if any(Unit(store.backup.files, u).damage() for u in manifest.units if u.path in damaged):
            raise lost_model(stage.name)


def refuse_own_models(store: Store, record: RunRecord | None) -> None:
    if record and not record.like:
        raise UsageError(
            f"{store.url} has models of its own, which --like would replace.",
            "Give a new store, or leave --like out.",
        )


def copy_models(like: Snapshot, run: Run) -> None:
    """Give a store all that another has learnt, unless it has just those models already."""
    record, store = run.record, run.store
    # The first stage is the catalog, which is each collection's own.
    stages = [stage for stage in run.configuration.stages[1:] if stage.backed_up]
    manifests = [like.manifest(stage.name) for stage in stages]
    digest = fingerprint([manifest.digest for manifest in manifests])
    if record.like == digest:
        return
    record.like, record.learnt_with = "copying", {}
    run.save()
    for stage, manifest in zip(stages, manifests, strict=True):
        rounds = {name: manifest.rounds[name] for name in stage.backed_up}
        inputs = None if stage.supports_inference else manifest.inputs
        progress = manifest.progress.model_copy(update={"core_seconds": 0.0})
        copy = manifest.model_copy(
            update={"rounds": rounds, "inputs": inputs, "progress": progress}
        )
        store.open_stage(progress)
        for unit in (Unit(like.store.files, metadata) for metadata in copy.units):
            if damage := unit.damage():
                remedy = "Mend it with `findling verify` and `findling resume`."
                raise FindlingError(f"In {like.store.url}, {damage.cause}", remedy)
            copy_unit(unit, store.files)
        store.write_manifest(copy)
    record.like, record.learnt_with = digest, like.record.learnt_with
    record.next_category_id = max(record.next_category_id, like.record.next_category_id)
    run.save()
