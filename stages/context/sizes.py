"""Default sizes. They grow with the collection, and reach the paper's at 11,000 images."""

from functools import partial

FULL_SIZE = 11_000


def _in_proportion(minimum: int, full: int, images: int) -> int:
    return min(full, max(minimum, round(full * images / FULL_SIZE)))


hits = partial(_in_proportion, 64, 200)
"""At least enough for 31 members and 20 unverified predictors, with some choice."""
whitening_windows = partial(_in_proportion, 50_000, 1_000_000)
components = partial(_in_proportion, 200, 2000)
samples_per_component = partial(_in_proportion, 200, 500)


def seeds(images: int) -> int:
    """One seed per image, but up to 8 in a small collection, where one would miss most objects."""
    return min(8 * images, _in_proportion(1000, FULL_SIZE, images))


def survivors(images: int) -> int:
    """About a quarter of the survivors turn out to be duplicates, and 50 should remain."""
    return min(images, _in_proportion(80, 1000, images))
