"""The kNN graph of images: by exact search, or in a large collection by an inverted file."""

import time
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from threadpoolctl import threadpool_limits

from findling.stages.kernels.graph import merge_best
from findling.stages.protocol import ArraySpec, Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.schemas.common import CLASS_TOKEN, HASHES
from findling.storage_schemas.schemas.graph import NEIGHBOUR_COSINE, NEIGHBOURS, PLACE
from findling.storage_schemas.schemas.spec import Floats

SPAN = 4096
PROBED_OVER_EXACT = 4
"""The cost of a candidate in the inverted file, as a multiple of its cost in exact search."""


class Neighbours(Stage):
    """Find each image's neighbours by the cosine of their class tokens."""

    name = "neighbours"
    version = 2
    inputs = ("features",)
    outputs = (NEIGHBOURS, NEIGHBOUR_COSINE, PLACE)
    vector: ClassVar[ArraySpec] = CLASS_TOKEN
    """The int8 feature that is compared. An image whose vector is zero is left out of the graph."""
    channels: ClassVar[int] = 384
    """Its usual length, for `estimate`."""

    count: Annotated[int, Field(ge=1, le=500, description="Neighbours per image.")] = 40
    exact_up_to: Annotated[
        int, Field(ge=0, description="Images; among more, the search is approximate.")
    ] = 50_000
    probes: Annotated[
        int, Field(ge=1, le=2048, description="Lists that it looks in; more finds more.")
    ] = 64

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        images = features.rows(self.vector)
        gather = partial(_read_embeddings, features, self.vector)
        embeddings = ctx.map("gather", gather, spans(images, SPAN), span=SPAN, scratch=True)
        if images > self.exact_up_to:
            from findling.stages.graph.inverted_file import search_lists  # it loads Faiss

            return search_lists(ctx, embeddings, self.count, self.probes)
        search = partial(_search, self.count, embeddings)
        return ctx.map("search", search, range(len(embeddings)), span=SPAN)

    def superlinear_seconds(self, images: int) -> float:
        from findling.stages.graph.inverted_file import list_count

        side = 1024
        tokens = np.random.default_rng(0).standard_normal((side, self.channels), np.float32)
        started = time.perf_counter()
        with threadpool_limits(1):
            (tokens @ tokens.T.copy()).max()
        each = (time.perf_counter() - started) / side**2
        if images <= self.exact_up_to:
            return each * images**2
        probed = min(self.probes / list_count(images, self.channels), 1)
        return each * PROBED_OVER_EXACT * probed * images**2


def _read_embeddings(images: Table, vector: ArraySpec, ids: range) -> TaskOutput:
    vectors, hashes = (np.stack(images.per_image(spec, ids)) for spec in (vector, HASHES))
    return TaskOutput({CLASS_TOKEN: vectors, HASHES: hashes})


def _tokens(unit: Unit) -> tuple[Floats, Floats]:
    """Return tokens and their norms. Products of whole numbers are exact in any order."""
    tokens = unit.read(CLASS_TOKEN).astype(np.float32)
    return tokens, np.sqrt(np.einsum("ij,ij->i", tokens, tokens))


def _search(count: int, embeddings: Table, index: int) -> TaskOutput:
    queries, query_norms = _tokens(embeddings[index])
    shape = (len(queries), count)
    cosines, ids = np.full(shape, -np.inf, np.float32), np.full(shape, -1, np.int32)
    ties = np.zeros(shape, np.uint64)
    for other, unit in enumerate(embeddings):
        tokens, norms = _tokens(unit)
        scores = queries @ tokens.T
        scores /= np.maximum(norms, 1)
        scores[:, norms == 0] = scores[query_norms == 0] = -np.inf
        if other == index:
            np.fill_diagonal(scores, -np.inf)
        candidates = np.arange(len(tokens), dtype=np.int32) + other * embeddings.span
        merge_best(scores, candidates, unit.read(HASHES)[:, 0].copy(), cosines, ids, ties)
    cosines = np.where(ids < 0, 0, cosines / np.maximum(query_norms, 1)[:, None])
    places = np.arange(len(ids)) + index * embeddings.span
    return TaskOutput({NEIGHBOURS: ids, NEIGHBOUR_COSINE: cosines, PLACE: places})
