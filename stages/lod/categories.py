"""Stage: categories that stay as the collection grows, with new ones for what does not fit."""

import contextlib
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.categories.by_embedding import CategoriesByEmbedding, Cosine
from findling.stages.categories.clustering import Groups, Vectors, find_centres, find_so_many
from findling.stages.protocol import Array, StageContext, Table, TaskOutput, Unit
from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.schemas.categories import GROUP_CENTRES
from findling.storage_schemas.schemas.common import BACKBONE, CATEGORY, HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.lod import OBJECT_CLASS

SPARE_SHARE = 0.1
"""Of the most categories, the share that a first run leaves free for kinds that come later."""
APART = 0.4
"""Two groups are distinct if their means' squared distance is this share of their own spread."""
MIN_APART = 0.01
"""And at least this, or a kind whose objects are all but identical would be split by noise."""
CHURN = 0.08
"""As many known objects may change category as this share of the number that were added."""
YOUNG = 0.2
"""While more of the known objects than this have no category, giving them one is no change."""
MIN_GAIN = 1e-4
"""In the sample's mean cosine to the centres. A move that gains less is not made."""
STRANGE = 0.05
"""A new kind's objects fit the old centres as badly as this share of the known objects do."""


class Categories(CategoriesByEmbedding):
    """Cluster the confident objects, and give each object the category that it fits.

    In a store that has been taught, an object's category is its class.
    """

    version = 3
    inputs = ("labels", "features", "objects")

    fit: Annotated[
        Cosine, Field(description="Least cosine to its group's centre; others are uncategorised.")
    ] = 0.45
    most: Annotated[
        int, Field(ge=1, le=200, description="The most categories, unless `count` is given.")
    ] = 40

    def run(self, ctx: StageContext) -> Table:
        if not ctx.table("labels").total("classes"):
            return super().run(ctx)
        # The clusters and their ids stand as they are, for when the labels are forgotten.
        if all(map(ctx.previous, self.backed_up)):
            for name in self.backed_up:
                ctx.keep(name)
        else:
            self.group_with_ids(ctx)
        objects = ctx.table("objects")
        digest, units = attrgetter("metadata.digest"), list(objects)
        return ctx.map("categories", _taught_classes, units, span=objects.span, depends_on=digest)

    def find_centres(self, ctx: StageContext, sample: Table) -> Table:
        weights = str(ctx.table("features", "backbone")[0].read(BACKBONE)[0])
        # Centres carry over only within one embedding space, and under the same settings.
        signature = int(fingerprint([asdict(self), weights]), 16)
        stats = {"signature": signature, "ids": ctx.images.rows(HASHES)}
        earlier = ctx.previous("centres")
        # Release 0.1.0 signed none, and its categories are built on as well.
        carries_on = earlier and not self.count and earlier.total("signature") in (signature, 0)
        old = earlier[0] if earlier and carries_on else None
        return ctx.once("centres", partial(self._cluster, sample, old, stats))

    def _cluster(self, sample: Table, earlier: Unit | None, stats: dict[str, int]) -> TaskOutput:
        embeddings, images = self.read_sample(sample)
        if self.count:
            groups = find_so_many(embeddings, self.count, fit=self.fit)
            return self.store_groups(groups, images, stats)
        centres = fit_centres(embeddings, self.most, self.fit, self.smallest)
        with contextlib.suppress(DamagedError):  # the ids still follow the majority
            if earlier and (old := earlier.read(GROUP_CENTRES)).shape[1] == centres.shape[1]:
                is_known = images < earlier.metadata.stats.get("ids", np.inf)
                centres = update_centres(old, centres, embeddings, is_known, self.most, self.fit)
        return self.store_groups(Groups.within(centres, self.fit), images, stats)


def _taught_classes(objects: Unit) -> TaskOutput:
    return TaskOutput({CATEGORY: objects.read(OBJECT_CLASS)})


def fit_centres(sample: Vectors, most: int, fit: float, smallest: int) -> Vectors:
    costs = partial(_ward_costs, most - int(SPARE_SHARE * most))
    return find_centres(sample, (len(sample) + 1) // 2, costs, fit, smallest)


def _ward_costs(most: int, products: Array, spreads: Array, sizes: Array) -> Array:
    """Groups merge while some are not distinct, and then while there are too many."""
    distances = np.maximum(products.diagonal()[:, None] + products.diagonal() - 2 * products, 0)
    unbiased = distances - (spreads / sizes)[:, None] - spreads / sizes
    is_alike = unbiased < np.maximum(APART * (spreads[:, None] + spreads) / 2, MIN_APART)
    np.fill_diagonal(is_alike, False)
    costs = distances * np.outer(sizes, sizes) / (sizes[:, None] + sizes)
    return np.where(is_alike if is_alike.any() else len(sizes) > most, costs, np.inf)


def update_centres(
    centres: Vectors, fresh: Vectors, sample: Vectors, is_known: Array, most: int, fit: float
) -> Vectors:
    """Move centres and add some of the `fresh` ones, as far as that leaves known objects in place.

    `is_known` marks the objects whose images were there when `centres` were made. A centre keeps
    its order, and goes only when it has no member left.
    """
    centres = centres[np.isin(np.arange(len(centres)), _nearest(sample @ centres.T, fit)[0])]
    if not len(centres):
        return fresh
    before, changed_so_far = _nearest(sample @ centres.T, fit)[0], 0
    allowed = CHURN * np.count_nonzero(~is_known)
    is_young = np.count_nonzero(is_known & (before < 0)) > YOUNG * np.count_nonzero(is_known)
    is_guarded = is_known & (before >= 0) if is_young else is_known
    for _ in range(3 * most):
        # A move takes a centre to its members' mean, or adds a fresh centre in the next row.
        cosines = sample @ centres.T
        labels, best = _nearest(cosines, fit)
        is_member = labels[:, None] == np.arange(len(centres))
        moves = np.vstack([l2_normalise(is_member.T @ sample + 1e-3 * centres), fresh])
        rows = np.minimum(np.arange(len(moves)), len(centres))
        other, second = _nearest(np.where(is_member, -1, cosines), fit)
        is_own = labels[:, None] == rows
        rivals, trials = np.where(is_own, second[:, None], best[:, None]), sample @ moves.T
        after = np.where(trials > rivals, rows, np.where(is_own, other[:, None], labels[:, None]))
        changed = (after != before[:, None])[is_guarded].sum(axis=0)
        gains = (np.maximum(trials, rivals) - best[:, None]).mean(axis=0)

        is_taken = trials[:, len(centres) :] > best[:, None]
        is_misfit = best <= (np.quantile(best[is_known], STRANGE) if is_known.any() else 1)
        is_new_kind = 2 * is_taken[is_misfit].sum(axis=0) > is_taken.sum(axis=0)
        has_room = len(centres) < np.where(is_new_kind, most, len(fresh))
        gains[len(centres) :] *= has_room & (is_taken.sum(axis=0) >= 2)
        gains *= (gains > MIN_GAIN) & (changed <= allowed)
        if not gains.any():
            break
        move = (gains / (1 + (changed - changed_so_far).clip(0))).argmax()
        centres = np.vstack([centres[: rows[move]], moves[move], centres[rows[move] + 1 :]])
        changed_so_far = changed[move]
    return centres


def _nearest(cosines: Array, fit: float) -> tuple[Array, Array]:
    """Given (object, group), return each object's group or -1, and its cosine to it or `fit`."""
    cosines = np.hstack([np.full((len(cosines), 1), fit, cosines.dtype), cosines])
    return cosines.argmax(axis=1) - 1, cosines.max(axis=1)
