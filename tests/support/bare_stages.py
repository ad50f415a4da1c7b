"""Runs stages on made-up arrays, with no images behind them."""

from findling.cluster.session import Placement
from findling.pipeline.config import Configuration, RunSettings
from findling.pipeline.progress import Observer
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.ingest.catalog import Catalog
from findling.stages.protocol import Stage
from findling.stages.sources.listing import ListedFile, Listing
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import spans
from findling.storage_schemas.units import TaskOutput

INLINE = Placement(workers=0)


def given(stage_name, arrays, span):
    """Return a stage that stores per-image arrays."""

    class Given(Stage):
        name, version, inputs, outputs = stage_name, 1, (), tuple(arrays)

        def run(self, ctx):
            units = spans(len(next(iter(arrays.values()))), span)
            outputs = (TaskOutput({spec: a[ids] for spec, a in arrays.items()}) for ids in units)
            return ctx.put("given", outputs, span=span)

    return Given()


def run_bare(location, stages, placement=INLINE, *, observer=None, until=None, **run_settings):
    store = Store.at(location)
    configuration = Configuration("lod", (Catalog(), *stages), RunSettings(**run_settings))
    listing = Listing("made-up", [ListedFile("none", 0, "")])
    options = {"observer": observer or Observer(), "until": until}
    launch("made-up", store, configuration, placement, "test", options, listing=listing)
    return Snapshot(store, store.record())
