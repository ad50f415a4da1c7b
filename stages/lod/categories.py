"""Groups objects by appearance: clusters a sample, then assigns every object."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.protocol import Stage, Work
from findling.stages.sampling import generator, key_hashes
from findling.storage_schemas.arrays import CATEGORY, EMBEDDING, OBJECT_COUNT
from findling.storage_schemas.encodings import unit_length
from findling.storage_schemas.lod_arrays import CATEGORY_CENTRES, SAMPLE_ORDER
from findling.storage_schemas.spec import ArraySpec, offsets
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import Piece, Unit


@dataclass(frozen=True)
class Categories(Stage):
    """Cluster the images' best objects, and give every object its nearest category."""

    name: ClassVar[str] = "categories"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("features", "objects")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (CATEGORY_CENTRES, CATEGORY)

    smallest: Annotated[int, Field(ge=2, description="Fewest sampled objects in a category.")] = 5
    sample_images: Annotated[int, Field(ge=1, le=5000, description="Images to cluster.")] = 4000
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def run(self, work: Work) -> None:
        objects = work.table("objects")
        units = spans(objects.rows(OBJECT_COUNT), objects.span)
        draw = partial(_sample, self, work.table("features"), objects)
        sample = work.map("sample", draw, units, scratch=True)
        centres = work.once("centres", partial(_cluster, self.smallest, sample))[0]
        work.map("categories", partial(_assign, centres), list(objects), span=objects.span)


def _sample(stage: Categories, images: Table, objects: Table, ids: range) -> Piece:
    unit = objects[ids.start // objects.span]
    counts, keys = unit.read(OBJECT_COUNT), key_hashes(images, ids)
    draws = np.array([generator(key, stage.seed).random() for key in keys])
    chosen = (counts > 0) & (draws < stage.sample_images / images.total("ok"))
    best = unit.read(EMBEDDING)[offsets(counts)[:-1][chosen]]
    return Piece({EMBEDDING: best, SAMPLE_ORDER: keys[chosen]})


def find_centres(embeddings: NDArray[np.float32], smallest: int) -> NDArray[np.float32]:
    """Return the centres of HDBSCAN's clusters, largest first; there may be none."""
    if len(embeddings) < 2 * smallest:  # HDBSCAN never calls everything one cluster
        return embeddings[:0]
    from sklearn.cluster import HDBSCAN

    distances = np.sqrt(np.maximum(2 - 2 * (embeddings @ embeddings.T), 0), dtype=np.float64)
    np.fill_diagonal(distances, 0)
    labels = HDBSCAN(smallest, metric="precomputed", copy=False).fit_predict(distances)
    members = labels == np.arange(labels.max() + 1)[:, None]
    members = members[np.argsort(-members.sum(axis=1), kind="stable")]
    return unit_length(members.astype(np.float32) @ embeddings)


def _cluster(smallest: int, sample: Table) -> Piece:
    embeddings = unit_length(sample.read(EMBEDDING)[np.argsort(sample.read(SAMPLE_ORDER))])
    centres = find_centres(embeddings, smallest)
    return Piece({CATEGORY_CENTRES: centres}, {"categories": len(centres)})


def _assign(clusters: Unit, objects: Unit) -> Piece:
    centres, embeddings = clusters.read(CATEGORY_CENTRES), objects.read(EMBEDDING)
    if not len(centres):
        return Piece({CATEGORY: np.full(len(embeddings), -1)})
    return Piece({CATEGORY: (embeddings.astype(np.float32) @ centres.T).argmax(axis=1)})
