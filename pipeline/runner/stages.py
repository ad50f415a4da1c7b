"""Takes a run through its stages, and records how it ended."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from findling.pipeline.runner import frozen
from findling.pipeline.runner.rounds import Rounds, Surroundings
from findling.pipeline.runner.work import StageWork
from findling.stages.catalog import Catalog
from findling.stages.protocol import Stage
from findling.storage_schemas.errors import CredentialsError, DamagedError, FindlingError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.records import FORMAT_VERSION, Failure, Manifest, StageProgress
from findling.storage_schemas.store import Store
from findling.storage_schemas.units import remove_unit


def planned(stage: Stage) -> StageProgress:
    """Name a stage's folder after its settings. Its inputs go into the names of its units."""
    folder = fingerprint([FORMAT_VERSION, stage.name]) if stage.remembers else _identity(stage)
    return StageProgress(name=stage.name, fingerprint=folder)


def identities(stages: Sequence[Stage]) -> dict[str, str]:
    return {stage.name: _identity(stage) for stage in stages}


def _identity(stage: Stage) -> str:
    return fingerprint([FORMAT_VERSION, stage.name, stage.version, stage.identity()])


def discard_damaged(store: Store, failures: Sequence[Failure]) -> None:
    """Remove the units that were found damaged, so that they count as missing."""
    units = {failure.unit for failure in failures if failure.damaged}
    for name, settings in {tuple(unit.split("/")[:2]) for unit in units}:
        manifest = store.find_manifest(StageProgress(name=name, fingerprint=settings))
        if manifest is not None:
            store.write_manifest(manifest.model_copy(update={"inputs": None}))
    for unit in units:
        if unit.count("/") == 2:  # otherwise it is the manifest that was damaged
            remove_unit(store.files, unit)


def run_stages(run: Surroundings, stages: Sequence[Stage], until: str | None) -> None:
    """Bring every stage up to date; after `until`, only take up what is already there."""
    journal = run.journal
    limits = asdict(run.limits)
    digests = {"source": run.listing.digest}
    manifests: dict[str, Manifest] = {}
    may_compute, is_frozen = True, journal.record.frozen
    mark = frozen.MARK if is_frozen else {}
    for index, stage in enumerate(stages):
        progress = journal.record.stages[index]
        inputs = {name: digests[name] for name in stage.inputs}
        if stage.remembers:
            inputs["settings"] = fingerprint([_identity(stage), journal.record.label_score])
        manifest = journal.store.find_manifest(progress)
        is_current = manifest and manifest.inputs in (inputs, inputs | mark)
        retry = may_compute and manifest and any(map(run.wants_retry, manifest.units))
        if manifest and ((is_current and not retry) or (is_frozen and not stage.applies)):
            is_behind = any(one.kept for one in journal.record.stages if one.name in inputs)
            kept = {"kept": not stage.applies and (is_behind or not is_current)}
            journal.record.stages[index] = manifest.progress.model_copy(update=kept)
            for unit in manifest.units:
                journal.count_files(unit)
            journal.observer.finish(journal.record.stages[index], reused=True)
        elif may_compute:
            if not is_frozen and not all(each.applies for each in stages[: index + 1]):
                journal.record.learnt_with = {}
            sources = {name: manifests[name] for name in stage.inputs if name in manifests}
            manifest = run_stage(stage, Rounds(run, progress, inputs, manifest), sources)
        else:
            break
        manifests[stage.name] = manifest
        # Content, not settings: a stage that is redone to the same effect disturbs no other.
        is_catalog = stage.name == Catalog.name
        digests[stage.name] = fingerprint([manifest.digest, limits if is_catalog else None])
        may_compute = may_compute and stage.name != until
    journal.record.state = "complete" if len(manifests) == len(stages) else "interrupted"
    if journal.record.state == "complete":
        journal.record.learnt_with = identities(stages)
    journal.save()


def run_stage(stage: Stage, rounds: Rounds, sources: Mapping[str, Manifest]) -> Manifest:
    journal, progress = rounds.run.journal, rounds.progress
    try:
        progress.state = "running"
        journal.save()
        journal.store.open_stage(progress)
        stage.run(StageWork(rounds, sources))
        manifest = Manifest(
            settings=asdict(stage),
            inputs=rounds.input_digests,
            rounds=rounds.kept,
            progress=progress.model_copy(update={"state": "complete"}),
        )
        journal.lease.check()
        journal.store.write_manifest(manifest)
        rounds.remove_scratch()
    except BaseException as error:
        is_failure = isinstance(error, Exception)
        progress.state = journal.record.state = "failed" if is_failure else "interrupted"
        if isinstance(error, Exception):
            journal.record.failures.append(_failure(stage.name, rounds.unit_at_work, error))
        with contextlib.suppress(FindlingError):  # the store or the lease may be what failed
            journal.save()
        if isinstance(error, CredentialsError):  # they worked at the start, so they have expired
            raise FindlingError(error.cause, f"{error.remedy} Then resume.") from None
        raise
    progress.state = "complete"
    journal.observer.finish(progress, reused=False)
    return manifest


def _failure(stage: str, unit: str, error: Exception) -> Failure:
    if isinstance(error, DamagedError):
        return Failure.of_damage(error)
    if isinstance(error, FindlingError):
        return Failure(stage=stage, unit=unit, cause=error.cause, remedy=error.remedy)
    remedy = "Run `findling resume`. If it fails again, this is a fault in findling: report it."
    return Failure(stage=stage, unit=unit, cause=f"{type(error).__name__}: {error}", remedy=remedy)
