"""What `clean` does on a full disk, and with the stages of other methods."""

from typing import ClassVar

import numpy as np
import pytest

import findling
from findling.pipeline.methods.lod.method import Lod
from findling.pipeline.methods.lod_paper.method import LodPaper
from findling.stages.protocol import Stage
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import PARTIAL_SUFFIX, Files
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.units import TaskOutput
from support import samples
from support.small_disk import quota


def test_clean_frees_a_full_disk(store):
    findling.resume(store, settings={"categories.smallest": 6}, workers=0)
    objects = samples.objects_by_key(store)
    stale = [at / f"zarr.json.0{PARTIAL_SUFFIX}" for at in (store, *store.glob("features/*/*-*/"))]
    others = [folder / "findling-x.json" for folder in (store, *store.glob("categories/*/"))]
    others.append(store / f".export{PARTIAL_SUFFIX}")
    for path in stale + others:
        path.write_bytes(b"x")
    planned = findling.clean(store, dry_run=True)
    with quota(store, 0):
        assert findling.clean(store, dry_run=True) == planned
        assert findling.clean(store) == planned
    assert planned.units > 0
    assert [path for path in stale + others if path.exists()] == others
    assert (findling.verify(store).damaged, samples.objects_by_key(store)) == ([], objects)


def test_clean_on_a_full_disk_leaves_a_live_writer_alone(store):
    partial = store / f"zarr.json.0{PARTIAL_SUFFIX}"
    partial.touch()
    with (
        lease.hold(Files(str(store)), "resume"),
        quota(store, 0),
        pytest.raises(findling.FindlingError, match="in use by"),
    ):
        findling.clean(store)
    assert partial.exists()


def test_a_run_that_fills_the_disk_says_so_and_resumes(pictures, tiny, expected, tmp_path):
    with quota(tmp_path, 50_000), pytest.raises(findling.FindlingError, match="Free some space"):
        findling.discover(pictures, tmp_path, settings=tiny, workers=0)
    assert not list(tmp_path.rglob(f"*{PARTIAL_SUFFIX}"))
    findling.resume(tmp_path, workers=0)
    assert samples.objects_by_key(tmp_path) == expected


class Retired(Stage):
    name: ClassVar[str] = "extra"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("catalog",)
    outputs: ClassVar[tuple[ArraySpec, ...]] = (ArraySpec("box", "int32", ("label",), "Drawn."),)

    def run(self, ctx):
        return ctx.put("labels", [TaskOutput({self.outputs[0]: np.arange(3)})])


class Stateful(Retired):
    stateful: ClassVar[bool] = True
    backed_up: ClassVar[tuple[str, ...]] = ("labels",)


@pytest.mark.parametrize("stage", [Retired, Stateful])
def test_clean_removes_another_methods_stage_unless_it_is_stateful(store, monkeypatch, stage):
    *earlier, last = Lod().stages()
    with monkeypatch.context() as patch:
        patch.setattr(Lod, "stages", lambda self: (*earlier, stage, last))
        findling.resume(store, workers=0)
    findling.resume(store, workers=0)
    monkeypatch.setattr(LodPaper, "post_stages", lambda self: (stage,))
    places = [store / "extra", store / "findling-backup/extra"]
    before = [samples.files_below(place) for place in places]
    assert (findling.clean(store).units, before[0] != {}) == (not stage.stateful, True)
    if stage.stateful:
        assert [samples.files_below(place) for place in places] == before
        assert before[1]
    else:
        assert not places[0].exists()
