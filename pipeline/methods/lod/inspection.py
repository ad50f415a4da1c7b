"""What each stage of the LOD method made of one image."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from findling.pipeline.inspection.graph_rows import Subject, neighbours_row, strongest_matches
from findling.pipeline.output.sheet import COLUMNS, Panel, Row, heat, highlight, tint
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.kernels.lod.regions import cover_cells
from findling.stages.lod.candidates import stored_candidates
from findling.stages.lod.foreground import foreground_map, probability
from findling.stages.lod.trees import Tree, read_trees
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.encodings import unpack_tokens
from findling.storage_schemas.schemas.graph import RANK
from findling.storage_schemas.schemas.spec import Array


def _tree(subject: Subject) -> Tree:
    tables = (subject.snapshot.table("features"), subject.snapshot.table("proposals"))
    return next(read_trees(*tables, range(subject.id, subject.id + 1)))


def _node_masks(subject: Subject) -> Array:
    tree = _tree(subject)
    return tree.masks[subject.read("descriptors", stored.NODE_REGION)].reshape(-1, *tree.grid)


def lod_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    subject = Subject(snapshot, image_id)
    if not subject.read("features", stored.GRID).all():
        yield Row("features: the image is blank, so it has no tokens", [])
        return
    drawers = {
        "features": _features,
        "proposals": _regions,
        "neighbours": neighbours_row,
        "matching": _matches,
        "ranking": _ranks,
        "foreground": _foreground,
    }
    # Under --frozen these may not know the image, though a model holds for any.
    kept = [stage.name for stage in snapshot.record.stages if stage.kept]
    for stage, draw in drawers.items():
        if stage in snapshot.finished and (stage not in kept or draw is _foreground):
            row = draw(subject, picture)
            yield replace(row, title=f"{stage}: {row.title}")


def _features(subject: Subject, picture: Image.Image) -> Row:
    rows, columns = subject.read("features", stored.GRID)
    tokens = unpack_tokens(subject.read("features", stored.TOKENS))
    main = np.linalg.svd(tokens - tokens.mean(axis=0), full_matrices=False)[0][:, :3]
    colours = (main - main.min(axis=0)) / np.maximum(np.ptp(main, axis=0), 1e-9)
    coloured = tint(picture, colours.reshape(rows, columns, 3))
    panels = [Panel(picture, "as read"), Panel(coloured, "tokens' three main components")]
    arrays = {spec: subject.read("features", spec) for spec in stored.CANDIDATE_ARRAYS}
    outlines, confidences = stored_candidates(arrays)
    for outline, confidence in zip(outlines[: COLUMNS - 2], confidences, strict=False):
        covered = cover_cells(outline.mask, outline.box, 2 * rows, 2 * columns) > 0.25
        panels.append(Panel(highlight(picture, covered), f"candidate, confidence {confidence:.2f}"))
    return Row(f"{rows} rows of {columns} cells, and {len(outlines)} candidates", panels)


def _regions(subject: Subject, picture: Image.Image) -> Row:
    tree = _tree(subject)
    largest_first = tree.masks[np.argsort(-tree.masks.sum(axis=1), kind="stable")]
    palette = np.random.default_rng(0).uniform(0.1, 1, (len(largest_first), 3))
    panels = []
    for count in sorted({min(count, len(palette)) for count in (2, 6, 14, 30, 60, len(palette))}):
        colours = np.zeros((len(tree.order), 3))
        for mask, colour in zip(largest_first[:count], palette, strict=False):
            colours[mask] = colour
        panels.append(Panel(tint(picture, colours.reshape(*tree.grid, 3)), f"largest {count}"))
    return Row(f"{len(palette)} regions", panels)


def _matches(subject: Subject, picture: Image.Image) -> Row:
    title, matches = strongest_matches(subject)
    panels = []
    for other, ours, theirs, weight in matches:
        panels += [
            Panel(highlight(picture, _node_masks(subject)[ours]), f"weight {weight}, with"),
            Panel(highlight(other.picture(), _node_masks(other)[theirs]), other.key()),
        ]
    return Row(title, panels)


def _ranks(subject: Subject, picture: Image.Image) -> Row:
    ranks, masks = subject.read("ranking", RANK), _node_masks(subject)
    if not ranks.any():
        return Row("no region of this image has a match", [])
    summed = np.tensordot(ranks, masks, 1)
    panels = [Panel(heat(picture, summed / summed.max()), "rank, summed over regions")]
    for place, node in enumerate(np.argsort(-ranks, kind="stable")[: COLUMNS - 1], 1):
        panels.append(Panel(highlight(picture, masks[node]), f"{place}: rank {ranks[node]:.2e}"))
    return Row(f"the best of {len(ranks)} nodes", panels)


def _foreground(subject: Subject, picture: Image.Image) -> Row:
    tree, snapshot = _tree(subject), subject.snapshot
    model = snapshot.table("foreground").read(stored.FOREGROUND_MODEL)
    by_cell = probability(tree.tokens, model).reshape(tree.grid)
    smooth = foreground_map(tree.tokens, model).reshape(tree.grid)
    panels = [Panel(heat(picture, by_cell), "by cell"), Panel(heat(picture, smooth), "smoothed")]
    return Row("from 0 (blue) to 1 (yellow)", panels)
