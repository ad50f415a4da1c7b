"""Takes a run through its stages, and records how it ended."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from findling.pipeline.runner import frozen
from findling.pipeline.runner.rounds import Rounds
from findling.pipeline.runner.run_context import RunContext
from findling.pipeline.runner.stage_context import RunningStage
from findling.stages.ingest.catalog import Catalog
from findling.stages.ingest.reading import STRETCH_VERSION, may_be_deep
from findling.stages.protocol import Stage
from findling.storage_schemas import backup
from findling.storage_schemas.errors import CredentialsError, DamagedError, FindlingError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.records import FORMAT_VERSION, Failure, Manifest, StageProgress
from findling.storage_schemas.store import Store, stage_folder
from findling.storage_schemas.units import remove_unit


def planned(stage: Stage) -> StageProgress:
    """Return a pending stage. Its settings name its folder, and its inputs name its units."""
    folder = fingerprint([FORMAT_VERSION, stage.name]) if stage.stateful else _identity(stage)
    return StageProgress(name=stage.name, fingerprint=folder)


def identities(stages: Sequence[Stage]) -> dict[str, str]:
    return {stage.name: _identity(stage) for stage in stages}


def _identity(stage: Stage) -> str:
    return fingerprint([FORMAT_VERSION, stage.name, stage.version, stage.identity()])


def discard_damaged(store: Store, failures: Sequence[Failure]) -> None:
    """Restore the damaged units that have a copy, and remove the others, so they are redone."""
    damaged = {failure.unit for failure in failures if failure.damaged and "/" in failure.unit}
    for name, settings in {tuple(unit.split("/")[:2]) for unit in damaged}:
        stage = StageProgress(name=name, fingerprint=settings)
        store.open_stage(stage)
        restored = backup.restore(store, stage)
        lost = {unit for unit in damaged - restored if unit.startswith(f"{stage_folder(stage)}/")}
        if lost and (manifest := store.find_manifest(stage)):
            store.write_manifest(manifest.model_copy(update={"inputs": None}))
        for unit in lost:
            remove_unit(store.files, unit)


def run_stages(run: RunContext, stages: Sequence[Stage], until: str | None) -> None:
    """Bring every stage up to date. Those after `until` are reused if current, but never run."""
    record = run.journal.record
    digests = {"source": run.listing.digest}
    manifests: dict[str, Manifest] = {}
    may_compute = True
    for index, stage in enumerate(stages):
        progress, inputs = record.stages[index], _input_digests(run, stage, digests)
        manifest = _find_or_restore(run, stage, progress, inputs)
        retry = may_compute and manifest and any(map(run.wants_retry, manifest.units))
        is_kept = record.frozen and not stage.supports_inference
        if is_kept and (manifest is None or manifest.inputs is None):
            if stage.backed_up:
                raise frozen.lost_model(stage.name)
            progress.kept, digests[stage.name] = True, ""  # only learning has a use for it
            continue
        if manifest and (is_kept or (_is_current(run, manifest, inputs) and not retry)):
            record.stages[index] = _reuse(run, stage, manifest, inputs)
        elif may_compute:
            if not record.frozen and not all(s.supports_inference for s in stages[: index + 1]):
                record.learnt_with = {}
            sources = {name: manifests[name] for name in stage.inputs if name in manifests}
            manifest = run_stage(stage, Rounds(run, progress, inputs, manifest), sources)
        else:
            break
        manifests[stage.name], digests[stage.name] = manifest, _output_digest(run, stage, manifest)
        issued = (int(unit.stats.get("next_id", 0)) for unit in manifest.units)
        record.next_category_id = max(record.next_category_id, *issued, 0)
        may_compute = may_compute and stage.name != until
    record.state = "complete" if record.is_whole else "interrupted"
    if record.is_whole:
        record.learnt_with = identities(stages)
    run.journal.save()


def _is_current(run: RunContext, manifest: Manifest, inputs: dict[str, str]) -> bool:
    mark = frozen.MARK if run.journal.record.frozen else {}
    return manifest.inputs in (inputs, inputs | mark)


def _find_or_restore(
    run: RunContext, stage: Stage, progress: StageProgress, inputs: dict[str, str]
) -> Manifest | None:
    store = run.journal.store
    manifest = store.find_manifest(progress)
    if stage.backed_up and not (manifest and _is_current(run, manifest, inputs)):
        backup.restore(store, progress)
        return store.find_manifest(progress)
    return manifest


def _reuse(
    run: RunContext, stage: Stage, manifest: Manifest, inputs: dict[str, str]
) -> StageProgress:
    """Take over a finished stage. It counts as `kept` if it has not learnt from these inputs."""
    journal = run.journal
    follows_kept = any(other.kept for other in journal.record.stages if other.name in inputs)
    is_stale = follows_kept or not _is_current(run, manifest, inputs)
    progress = manifest.progress.model_copy(
        update={"kept": is_stale and not stage.supports_inference}
    )
    for unit in manifest.units:
        journal.count_files(unit)
    backup.back_up(journal.store, manifest, stage.backed_up)
    journal.observer.finish(progress, reused=True)
    return progress


def _output_digest(run: RunContext, stage: Stage, manifest: Manifest) -> str:
    """Hash content, not settings, so that a stage redone with the same result disturbs no other."""
    limits = asdict(run.configuration.limits) if stage.name == Catalog.name else None
    return fingerprint([manifest.digest, limits])


def _input_digests(run: RunContext, stage: Stage, digests: Mapping[str, str]) -> dict[str, str]:
    inputs = {name: digests[name] for name in stage.inputs}
    if stage.stateful:
        inputs["settings"] = fingerprint([_identity(stage), run.journal.record.label_score])
    if stage.reads_images and may_be_deep(run.listing.files):
        inputs["stretch"] = STRETCH_VERSION
    return inputs


def run_stage(stage: Stage, rounds: Rounds, sources: Mapping[str, Manifest]) -> Manifest:
    """Run a stage and write its manifest, or else record in the store why it stopped."""
    journal, progress = rounds.run.journal, rounds.progress
    try:
        progress.state = "running"
        journal.save()
        journal.store.open_stage(progress)
        result = stage.run(RunningStage(rounds, sources))
        progress.summary = stage.summary(result)
        manifest = Manifest(
            settings=asdict(stage),
            inputs=rounds.input_digests,
            rounds=rounds.kept,
            result=next(name for name, kept in rounds.kept.items() if kept is result.record),
            progress=progress.model_copy(update={"state": "complete"}),
        )
        manifest.progress.digest = manifest.digest
        journal.lease.check()
        journal.store.write_manifest(manifest)
        backup.back_up(journal.store, manifest, stage.backed_up)
        rounds.remove_scratch()
    except BaseException as error:
        is_failure = isinstance(error, Exception)
        progress.state = journal.record.state = "failed" if is_failure else "interrupted"
        if isinstance(error, Exception):
            journal.record.failures.append(_failure(stage.name, rounds.current_unit, error))
        with contextlib.suppress(FindlingError):  # the store or the lease may be what failed
            journal.save()
        if isinstance(error, CredentialsError):  # they worked at the start, so they have expired
            raise FindlingError(error.cause, f"{error.remedy} Then resume.") from None
        raise
    progress.state, progress.digest = "complete", manifest.digest
    journal.observer.finish(progress, reused=False)
    return manifest


def _failure(stage: str, unit: str, error: Exception) -> Failure:
    if isinstance(error, DamagedError):
        return Failure.of_damage(error)
    if isinstance(error, FindlingError):
        return Failure(stage=stage, unit=unit, cause=error.cause, remedy=error.remedy)
    remedy = "Run `findling resume`. If it fails again, this is a fault in findling: report it."
    return Failure(stage=stage, unit=unit, cause=f"{type(error).__name__}: {error}", remedy=remedy)
