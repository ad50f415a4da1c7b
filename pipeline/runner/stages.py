"""Takes a run through its stages, and records how it ended."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial

from findling.pipeline.runner import frozen
from findling.pipeline.runner.rounds import REDONE
from findling.pipeline.runner.run import Run
from findling.pipeline.runner.stage_context import RunningStage
from findling.stages.ingest.catalog import Catalog
from findling.stages.ingest.reading import STRETCH_VERSION, may_be_deep
from findling.stages.protocol import Stage
from findling.storage_schemas import backup
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.records import Manifest, StageProgress
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.units import remove_unit


def discard_damaged(run: Run) -> None:
    """Restore the damaged units that have a copy, and remove the others, so they are redone."""
    store, known = run.store, {stage.name: stage for stage in run.record.stages}
    damaged = {f.unit for f in run.record.failures if f.damaged and "/" in f.unit}
    for name, settings in {tuple(unit.split("/")[:2]) for unit in damaged}:
        stage = StageProgress(name=name, fingerprint=settings)
        with run.working_on(known.get(name, stage)):
            store.open_stage(stage)
            lost = {unit for unit in damaged if unit.startswith(f"{stage_folder(stage)}/")}
            lost -= backup.restore(store, stage)
            if lost and (manifest := store.find_manifest(stage)):
                store.write_manifest(manifest.model_copy(update={"inputs": None}))
            for unit in lost:
                remove_unit(store.files, unit)
    run.record.failures = []


def run_stages(run: Run, until: str | None) -> None:
    """Bring every stage up to date. Those after `until` are reused if current, but never run."""
    record, stages = run.record, run.configuration.stages
    digests = {"source": run.listing.digest}
    manifests: dict[str, Manifest] = {}
    may_compute = True
    for index, stage in enumerate(stages):
        progress, inputs = record.stages[index], _input_digests(run, stage, digests)
        with run.working_on(progress):
            manifest = run.store.find_manifest(progress)
            if stage.backed_up and not _is_current(run, manifest, inputs):
                backup.restore(run.store, progress)
                manifest = run.store.find_manifest(progress)
            retry = may_compute and manifest and any(map(run.wants_retry, manifest.units))
            retry = retry or stage.name in run.given
            is_kept = record.frozen and not stage.supports_inference
            if is_kept and (manifest is None or manifest.inputs is None):
                if stage.backed_up:
                    raise frozen.lost_model(stage.name)
                progress.kept, digests[stage.name] = True, ""  # only learning has a use for it
                continue
            if manifest and (is_kept or (_is_current(run, manifest, inputs) and not retry)):
                record.stages[index] = _reuse(run, stage, manifest, inputs)
            elif may_compute:
                so_far = [stage, *(earlier for earlier in stages[:index] if earlier.inputs)]
                if not record.frozen and not all(each.supports_inference for each in so_far):
                    record.learnt_with = {}
                sources = {name: manifests[name] for name in stage.inputs if name in manifests}
                manifest = run_stage(run, stage, progress, inputs, sources, manifest)
            else:
                break
        # Content is hashed, so that a stage redone with the same result disturbs no other.
        limits = stage.size_limits if isinstance(stage, Catalog) else None
        manifests[stage.name] = manifest
        digests[stage.name] = fingerprint([manifest.digest, limits])
        issued = (int(unit.stats.get("next_id", 0)) for unit in manifest.units)
        record.next_category_id = max(record.next_category_id, *issued, 0)
        may_compute = may_compute and stage.name != until
    record.state = "complete" if record.is_whole else "interrupted"
    if record.is_whole:
        record.learnt_with = {stage.name: stage.fingerprint for stage in stages}
    run.save()


def _is_current(run: Run, manifest: Manifest | None, inputs: dict[str, str]) -> bool:
    mark = frozen.MARK if run.record.frozen else {}
    return manifest is not None and manifest.inputs in (inputs, inputs | mark)


def _reuse(run: Run, stage: Stage, manifest: Manifest, inputs: dict[str, str]) -> StageProgress:
    """Take over a finished stage. It counts as `kept` if it has not learnt from these inputs."""
    follows_kept = any(other.kept for other in run.record.stages if other.name in inputs)
    is_stale = follows_kept or not _is_current(run, manifest, inputs)
    progress = manifest.progress.model_copy()
    progress.kept = is_stale and not stage.supports_inference
    for unit in manifest.units:
        run.record.images.add(unit.stats)
    backup.back_up(run.store, manifest, stage.backed_up)
    run.observer.finish(progress, reused=True)
    return progress


def _input_digests(run: Run, stage: Stage, digests: Mapping[str, str]) -> dict[str, str]:
    inputs = {name: digests[name] for name in stage.inputs}
    if stage.stateful:
        inputs["settings"] = fingerprint([stage.fingerprint, run.record.label_score])
    if stage.reads_images and may_be_deep(run.listing.files):
        inputs["stretch"] = STRETCH_VERSION
    if times := run.record.redone.get(stage.name):
        inputs[REDONE] = str(times)
    return inputs


def run_stage(
    run: Run,
    stage: Stage,
    progress: StageProgress,
    inputs: dict[str, str],
    sources: Mapping[str, Manifest],
    last: Manifest | None,
) -> Manifest:
    """Run a stage and write its manifest. `last` is the one that it replaces."""
    progress.state, progress.started = "running", datetime.now(UTC)
    run.save()
    run.store.open_stage(progress)
    is_redo = last is not None and inputs.get(REDONE) not in (None, (last.inputs or {}).get(REDONE))
    has_ids = stage.stateful or stage.name == Catalog.name  # which even a redo must build on
    ctx = RunningStage(run, progress, inputs, sources, None if is_redo and not has_ids else last)
    result = stage.run(ctx)
    progress.summary = stage.summary(result)
    manifest = Manifest(
        settings=asdict(stage),
        inputs=ctx.input_digests,
        rounds=ctx.kept,
        result=next(name for name, kept in ctx.kept.items() if kept is result.record),
        progress=progress.model_copy(update={"state": "complete", "ended": datetime.now(UTC)}),
    )
    manifest.progress.digest = manifest.digest
    if is_redo and last and last.digest != manifest.digest and not has_ids:
        # Otherwise they would copy the rows that they made from the old result.
        run.record.redo(s.name for s in run.configuration.stages if stage.name in s.inputs)
        run.save()
    run.lease.check()
    run.store.write_manifest(manifest)
    backup.back_up(run.store, manifest, stage.backed_up)
    concurrently(partial(remove_unit, run.store.files), ctx.scratch)
    progress.state, progress.digest = "complete", manifest.digest
    progress.ended = manifest.progress.ended
    run.observer.finish(progress, reused=False)
    return manifest
