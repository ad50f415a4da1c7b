"""Reproduces the table and plots of LOD (Vo et al., 2021) on any labelled collection."""

import json
import os
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from findling.pipeline.config import configure, user_settings
from findling.pipeline.evaluation.command import Scores, evaluate, score_predictions, with_failures
from findling.pipeline.operations.discover import choose_placement
from findling.pipeline.options import TableOptions, takes_options
from findling.pipeline.output.files import claiming, replacing
from findling.pipeline.output.plot import require_matplotlib, write_curves, write_scatter
from findling.pipeline.progress import log
from findling.pipeline.results import results
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, FoundObject
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.truth import read_truth
from findling.stages.ingest.catalog import Catalog
from findling.stages.sources.listing import Listing, list_source
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.locations import Location, absolute, local_path
from findling.storage_schemas.store import Store

METHOD = "lod-paper"
RANKERS = ("none", "q", "p", "lod")
"""LOD is last, so that it is what the store is left with."""
FIXED_BOX_MARGIN = 0.15
"""The baseline's one box leaves this share of the image out on each side."""
TIMED_STAGES = ("features", "matching", "ranking")


@dataclass(frozen=True)
class TableRow:
    """The scores of one ranker on one variant, in percent."""

    ranker: str
    proposals: str
    features: str
    corloc: float
    odap50: float
    odap: float


@dataclass(frozen=True)
class ClassRecall:
    objects: int
    recall: float


@dataclass(frozen=True)
class PaperTable:
    images: int
    """How many were scored."""
    rows: list[TableRow]
    classes: dict[str, ClassRecall]
    """These and the times are of the first variant, ranked by LOD."""
    core_seconds: dict[int, dict[str, float]]
    """By number of images, then by stage."""


@takes_options
def table(
    source: Location,
    folder: Location,
    truth: Location | Sequence[Location],
    *,
    sizes: Sequence[int] | None = None,
    **options: Unpack[TableOptions],
) -> PaperTable:
    """Run `--method lod-paper` with each ranker, and score it. Run again, it does what is missing.

    `self_supervised` and `boxes` each add variants to the one that the settings give. Random
    parts of the collection, of `sizes` images, are run to be timed: by default an eighth, a quarter
    and a half. `folder` gets table.json, recall.svg, time.svg and, without `stores`, the stores.
    """
    require_matplotlib("`findling table`")
    values, seed = user_settings(options["config"], options["settings"]), options["seed"]
    if "ranking.ranker" in values:
        raise UsageError("The table has a row for every ranker.", "Leave ranking.ranker out.")
    if options["boxes"] is not None and values.get("proposals.file"):
        raise UsageError("--boxes would replace proposals.file.", "Give only one of them.")
    variants = _variants(values, seed, options["self_supervised"], options["boxes"])
    placement = choose_placement(options)
    source_url, out = absolute(source, "The source"), local_path(folder, "The table's folder")
    root = absolute(options["stores"] or out / "stores", "--stores")
    listing = list_source(source_url, root, configure(METHOD, values, seed).stage(Catalog))
    parts = _nested_samples(listing, sizes, seed or 0)
    truths = [truth] if isinstance(truth, str | os.PathLike) else truth
    paths = [local_path(path, "The truth") for path in truths]
    frequencies = _class_frequencies(paths, listing)
    with claiming(out, "table"):
        pass

    def run(name: str, variant: Mapping[str, object], part: Listing) -> str:
        store, configuration = Store.at(f"{root}/{name}"), configure(METHOD, variant, seed)
        launch(source_url, store, configuration, placement, "table", options, listing=part)
        return store.url

    rows, lod_runs = [], []
    for (proposals, features), variant in variants.items():
        for ranker in RANKERS:
            log.info("Ranker %s, %s proposals, %s features.", ranker, proposals, features)
            url = run(f"{proposals}_{features}", {**variant, "ranking.ranker": ranker}, listing)
            scores = evaluate(url, paths)
            rows.append(_row(ranker, proposals, "-" if ranker == "none" else features, scores))
        lod_runs.append((url, scores))
    url, scores = lod_runs[0]
    fixed = _row("-", "one fixed box", "-", score_predictions(_fixed_boxes(url), paths))

    timed = []
    for part in parts:
        log.info("Timing %d images.", len(part.files))
        # Each sample has its own store, or the last sample's images would count as removed.
        name = f"part-{len(part.files)}-{fingerprint([file.key for file in part.files])}"
        timed.append(run(name, next(iter(variants.values())), part))
    result = PaperTable(
        scores.images.scored,
        list(dict.fromkeys([fixed, *rows])),
        {name: ClassRecall(frequencies[name], recall) for name, recall in scores.recall.items()},
        dict(map(_core_seconds, [*timed, url])),
    )
    _write(result, out)
    return result


def _variants(
    values: Mapping[str, object], seed: int | None, self_supervised: bool, boxes: Location | None
) -> dict[tuple[str, str], Mapping[str, object]]:
    """Return each variant's settings, by the names of its proposals' source and its features."""
    variants, named = [values], {}
    if self_supervised:
        networks = {"features.network": "self-supervised", "features.proposal_network": "same"}
        variants.append({**values, **networks})
    if boxes is not None:
        variants += [{**variant, "proposals.file": os.fspath(boxes)} for variant in variants]
    for variant in variants:
        configuration = configure(METHOD, variant, seed)
        for stage in configuration.stages:
            stage.identity()  # so that a later variant's missing file is refused now
        settings = configuration.settings()
        network, proposing = (settings["features"][key] for key in ("network", "proposal_network"))
        proposing = network if proposing == "same" else proposing
        named["supplied" if settings["proposals"]["file"] else proposing, network] = variant
    return named


def _nested_samples(listing: Listing, sizes: Sequence[int] | None, seed: int) -> list[Listing]:
    """Return random samples of the images, by size. Each contains the smaller ones."""
    images = len(listing.files)
    if sizes is None:
        sizes = [images // share for share in (8, 4, 2) if images // share >= 4]
    if not all(2 <= size <= images for size in sizes):
        raise UsageError(f"--sizes must lie between 2 and the source's {images} images.")
    shuffled = random.Random(seed).sample(listing.files, images)
    return [Listing(listing.base, sorted(shuffled[:size])) for size in sorted({*sizes} - {images})]


def _class_frequencies(paths: Sequence[Path], listing: Listing) -> Counter[str]:
    """Count each class's objects, refusing now any truth that could not be scored later."""
    true = read_truth(paths)
    if true[0].boxes is None:
        raise UsageError("The table needs true boxes.", "For purity, use `findling evaluate`.")
    present = pair_names([image.key for image in true], [file.key for file in listing.files])
    frequencies = Counter(name for index in present for name in true[index].classes)
    if not frequencies:
        raise UsageError(
            f"The truth has no object in the source's images, such as {listing.files[0].key!r}.",
            "Images are matched by relative path, then by file name without its suffix.",
        )
    return frequencies


def _fixed_boxes(store: str) -> Iterator[FoundImage]:
    for image in with_failures(results.open(store)):
        x, y = FIXED_BOX_MARGIN * image.width, FIXED_BOX_MARGIN * image.height
        box = (x, y, image.width - x, image.height - y)
        found = FoundObject(0, box, 1.0, UNCATEGORISED, np.zeros(0, np.float32), None)
        yield replace(image, objects=(found,) if image.width else ())


def _row(ranker: str, proposals: str, features: str, scores: Scores) -> TableRow:
    figures = (scores.corloc, scores.odap50, scores.odap)
    return TableRow(ranker, proposals, features, *(figure or 0.0 for figure in figures))


def _core_seconds(store: str) -> tuple[int, dict[str, float]]:
    record = Snapshot.of(store).record
    return record.images.ok, {stage.name: round(stage.core_seconds, 1) for stage in record.stages}


def _write(result: PaperTable, folder: Path) -> None:
    with replacing(str(folder.absolute() / "table.json")) as file:
        file.write(json.dumps(asdict(result), indent=2).encode())
    points = {name: (each.objects, each.recall) for name, each in result.classes.items()}
    write_scatter(folder / "recall.svg", "true objects of the class", "recall (%)", points)
    sizes = [0, *result.core_seconds]
    runs = [dict.fromkeys(TIMED_STAGES, 0.0), *result.core_seconds.values()]
    minutes = {"all stages": [sum(run.values()) / 60 for run in runs]}
    minutes |= {stage: [run[stage] / 60 for run in runs] for stage in TIMED_STAGES}
    curves = {name: (sizes, values) for name, values in minutes.items()}
    write_curves(folder / "time.svg", "images", "core-minutes", curves)
