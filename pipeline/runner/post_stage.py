"""Runs one further stage on a finished store, without going back to its source.

The stage joins the record, so `status`, `inspect` and `verify` see it. The next `discover` or
`resume` drops it from there; its units stay for another time, until `clean`.
"""

from dataclasses import asdict

from findling.cluster.session import Placement
from findling.pipeline.config import Configuration
from findling.pipeline.progress import Observer
from findling.pipeline.runner.journal import Journal
from findling.pipeline.runner.rounds import Rounds
from findling.pipeline.runner.run_context import LastRun, RunContext, session_and_lease
from findling.pipeline.runner.stages import discard_damaged, planned, run_stage
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.protocol import Stage
from findling.stages.sources.listing import Listing
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.records import Manifest
from findling.storage_schemas.store import Store


def run_post_stage(
    snapshot: Snapshot,
    configuration: Configuration,
    stage: Stage,
    placement: Placement,
    observer: Observer,
) -> Manifest:
    """`snapshot` is the store as it was when `stage` was set up."""
    store, saved = Store.at(snapshot.store.url), snapshot.record
    if any(
        not failure.unit.startswith(stage.name) for failure in saved.failures if failure.damaged
    ):
        raise FindlingError(f"{store.url} is damaged.", "Run `findling resume` first.")
    sources = {name: snapshot.manifest(name) for name in stage.inputs}
    inputs = {name: manifest.digest for name, manifest in sources.items()}
    no_files = Listing(saved.base, [])
    with session_and_lease(
        store, configuration, placement, no_files, images=saved.images.ok, command=stage.name
    ) as (session, held):
        if store.record() != saved:
            raise FindlingError(f"{store.url} changed meanwhile.", "Run the command again.")
        discard_damaged(store, saved.failures)
        progress = planned(stage)
        record = saved.model_copy(deep=True, update={"state": "running", "failures": []})
        record.stages = [*(one for one in record.stages if one.name != stage.name), progress]
        record.settings[stage.name] = asdict(stage)
        journal = Journal(store, held, observer, record, saved)
        manifest = store.find_manifest(progress)
        if manifest and manifest.inputs == inputs:
            record.stages[-1] = manifest.progress
            observer.finish(manifest.progress, reused=True)
        else:
            run = RunContext(journal, session, configuration, no_files, LastRun(store))
            manifest = run_stage(stage, Rounds(run, progress, inputs, manifest), sources)
        record.state = "complete"
        journal.save()
    return manifest
