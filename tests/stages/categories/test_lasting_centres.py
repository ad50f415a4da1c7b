"""The default method's categories, on made-up embeddings and in a run that grows."""

import numpy as np
import pytest
from PIL import ImageDraw

import findling
from findling.stages.lod.categories import fit_centres, update_centres
from findling.storage_schemas.schemas.encodings import l2_normalise
from support import samples

MOST, FIT = 40, 0.45
KINDS = l2_normalise(np.random.default_rng(0).normal(size=(30, 128)))


def objects(kinds, seed=1, noise=0.6):
    random = np.random.default_rng(seed)
    return l2_normalise(KINDS[kinds] + noise * l2_normalise(random.normal(size=(len(kinds), 128))))


def nearest(sample, centres):
    return (sample @ centres.T).argmax(axis=1)


def grown(centres, sample, known, most=MOST):
    fresh, is_known = fit_centres(sample, most, FIT, 2), np.arange(len(sample)) < known
    return update_centres(centres, fresh, sample, is_known, most, FIT)


@pytest.mark.parametrize("sizes", [[200, 60, 20, 10], [150], [6, 4]], ids=len)
def test_the_kinds_are_found_largest_first(sizes):
    kinds = np.repeat(range(len(sizes)), sizes)
    centres = fit_centres(objects(kinds), MOST, FIT, 2)
    assert (len(centres), nearest(objects(kinds), centres).tolist()) == (len(sizes), kinds.tolist())


def test_a_first_run_leaves_room_for_a_later_kind():
    kinds = np.repeat(range(13), 20)
    sample = objects(kinds)
    centres = fit_centres(sample[:240], 10, FIT, 2)
    assert len(centres) == 9
    assert (nearest(sample, grown(centres, sample, 240, 10)) == 9).tolist() == list(kinds == 12)


def test_known_objects_stay_where_a_fresh_run_would_move_them():
    """Each object is a blend of two kinds, so that there are no gaps to hold the borders."""
    random = np.random.default_rng(2)
    angles = random.uniform(0, 2 * np.pi, (600, 1))
    blends = np.cos(angles) * KINDS[0] + np.sin(angles) * KINDS[1]
    sample = l2_normalise(blends + 0.3 * l2_normalise(random.normal(size=blends.shape)))
    centres = first = fit_centres(sample[:400], MOST, FIT, 2)
    for known in range(400, 600, 40):
        centres = grown(centres, sample[: known + 40], known)
    before = nearest(sample[:400], first)
    assert (nearest(sample[:400], centres) == before).mean() >= 0.95
    afresh = nearest(sample[:400], fit_centres(sample, MOST, FIT, 2))
    assert sum(np.bincount(afresh[before == each]).max() for each in set(before)) < 0.95 * 400


def test_a_centre_goes_with_its_last_member():
    sample = objects(np.repeat(range(3), [40, 30, 20]))
    centres = grown(fit_centres(sample, MOST, FIT, 2), sample[40:], 50)
    assert nearest(centres, KINDS).tolist() == [1, 2]


def test_a_new_colour_gets_a_new_category_and_the_others_stay(tmp_path, tiny):
    source, store = samples.write_pictures(tmp_path / "source", range(12)), tmp_path / "store"
    findling.discover(source, store, settings=tiny | {"categories.most": 40}, workers=0)
    before = {key: found[0][2] for key, found in samples.objects_by_key(store).items()}
    for number in range(12, 16):
        image, box = samples.picture(number)
        ImageDraw.Draw(image).ellipse(box, samples.DECOY)
        image.save(source / f"{number:04d}.jpg", quality=90)
    findling.resume(store, workers=0)
    after = {key: found[0][2] for key, found in samples.objects_by_key(store).items()}
    assert before.items() <= after.items()
    assert min(after[key] for key in after.keys() - before) > max(before.values()) >= 0


def test_a_kind_is_not_split_by_slight_variants():
    random = np.random.default_rng(0)
    kinds = np.repeat(np.eye(3, 64), 4, axis=0)
    variants = kinds + 0.005 * random.standard_normal(kinds.shape)
    sample = np.repeat(variants, 10, axis=0) + 0.002 * random.standard_normal((120, 64))
    assert len(fit_centres(l2_normalise(sample), 40, 0.5, 2)) == 3
