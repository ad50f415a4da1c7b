"""Finished stores whose objects are given by the test, with source files to match."""

import io
import time
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from findling.stages.categories.id_registry import IdRegistry
from findling.stages.instances import Instances
from findling.stages.sampling import span_for
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.records import (
    ImageCounts,
    Manifest,
    RoundRecord,
    RunRecord,
    StageProgress,
)
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, Status
from findling.storage_schemas.schemas.spec import pack
from findling.storage_schemas.store import Store, stage_folder
from findling.storage_schemas.tables import spans
from findling.storage_schemas.units import TaskOutput, write_unit

SIZE = (160, 120)
DISC = np.hypot(*np.ogrid[-1:1:24j, -1:1:24j]) < 1.02


@dataclass(frozen=True)
class Thing:
    category: int
    score: float = 0.9
    box: tuple = (20, 20, 100, 90)
    mask: np.ndarray | None = field(default_factory=lambda: DISC)
    looks_like: int | None = None
    """Things with the same number have close embeddings. By default, their category."""


@dataclass(frozen=True)
class File:
    key: str
    things: tuple = ()
    status: Status = Status.OK
    reason: str = ""
    copy_of: str | None = None


def write_store(folder, files, *, channels=32, size=SIZE, revisions=(1,)):
    """Write `folder`/source and `folder`/store, and return the store."""
    random, source = np.random.default_rng(0), folder / "source"
    noise = io.BytesIO()  # the costliest picture to compress
    Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8)).save(noise, "JPEG")
    looks = random.normal(size=(1000, channels))

    def read(file):
        text, picture = (file.copy_of or file.key).encode(), noise.getvalue()
        content = picture[:2] + b"\xff\xfe" + (len(text) + 2).to_bytes(2) + text + picture[2:]
        (source / file.key).parent.mkdir(parents=True, exist_ok=True)
        (source / file.key).write_bytes(content)
        return {
            arrays.STATUS: np.array(file.status),
            arrays.REASON: np.array(file.reason),
            arrays.GEOMETRY: np.array([*size, 1]),
            arrays.HASHES: np.array([hash64(file.key.encode()), hash64(content)], np.uint64),
            arrays.THUMBNAIL: random.integers(0, 256, (arrays.THUMBNAIL_SIDE,) * 2),
            arrays.TINT: random.integers(0, 256, (arrays.TINT_SIDE, arrays.TINT_SIDE, 2)),
        }

    def found(file):
        things = file.things
        kinds = [
            thing.category if thing.looks_like is None else thing.looks_like for thing in things
        ]
        return Instances(
            np.array([thing.box for thing in things]),
            np.array([thing.score for thing in things]),
            [thing.mask for thing in things],
            looks[kinds] + random.normal(0, 0.5, (len(things), channels)),
        ).to_arrays()

    def statuses(some):
        return {each.name.lower(): sum(file.status == each for file in some) for each in Status}

    def categories(some):
        return np.array([thing.category for file in some for thing in file.things])

    ids = np.setdiff1d(categories(files), [-1])
    registry = replace(
        IdRegistry.empty(), ids=ids, next_id=ids.max(initial=-1) + 1, revisions=revisions
    )
    span = span_for(len(files))
    rounds = {
        ("catalog", "unread", 0): None,
        ("catalog", "files", 4096): lambda some: TaskOutput(
            {
                arrays.KEY: np.array([file.key for file in some]),
                arrays.FILE_BYTES: np.full(len(some), noise.tell()),
                arrays.TAG: np.full(len(some), ""),
            }
        ),
        ("features", "images", BLOCK_IMAGES): lambda some: TaskOutput(
            pack([read(file) for file in some]), statuses(some)
        ),
        ("objects", "objects", span): lambda some: TaskOutput(pack([found(file) for file in some])),
        ("categories", "ledger", len(files)): lambda _: registry.to_output(),
        ("categories", "categories", span): lambda some: TaskOutput(
            {arrays.CATEGORY: categories(some)}
        ),
    }
    store, manifests = Store.at(folder / "store"), {}
    for (stage, name, span), make_output in rounds.items():
        progress = StageProgress(name=stage, state="complete", fingerprint="0" * 12)
        blank = Manifest(settings={}, inputs={}, rounds={}, progress=progress, result=name)
        units = [
            write_unit(
                store.files,
                f"{stage_folder(progress)}/{name}-{ids.start:06d}",
                make_output(files[ids.start : ids.stop]),
                time.perf_counter(),
            )
            for ids in (spans(len(files), span) if make_output else ())
        ]
        manifests.setdefault(stage, blank).rounds[name] = RoundRecord(span=span, units=units)
        manifests[stage].result = name
    for manifest in manifests.values():
        store.write_manifest(manifest)
    record = RunRecord(
        source=str(source),
        base=str(source),
        method="lod",
        label_score=0.3,
        settings={stage: {} for stage in manifests} | {"catalog": {"max_pixels": 10**8}},
        versions={},
        state="complete",
        images=ImageCounts(listed=len(files), **statuses(files)),
        stages=[manifest.progress for manifest in manifests.values()],
    )
    store.write_record(record)
    return folder / "store"


def crowd(images, each, categories, *, mask=DISC):
    """Return files with `each` objects of random scores, in categories of falling size."""
    random = np.random.default_rng(1)
    ids = (categories * random.random((images, each)) ** 2).astype(int).tolist()
    scores = (-np.sort(-random.uniform(0.3, 1, (images, each)))).tolist()
    return [
        File(
            f"camera {image % 40}/IMG_{image:07d}.jpg",
            tuple(Thing(*pair, mask=mask) for pair in zip(ids[image], scores[image], strict=True)),
        )
        for image in range(images)
    ]
