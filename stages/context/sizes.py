"""Default sizes. They grow with the collection, and reach the paper's at 11,000 images."""

FULL_SIZE = 11_000


def _in_proportion(images: int, minimum: int, full: int) -> int:
    return min(full, max(minimum, round(full * images / FULL_SIZE)))


def seeds(images: int) -> int:
    """One seed per image, but up to 8 in a small collection, where one would miss most objects."""
    return min(8 * images, _in_proportion(images, 1000, FULL_SIZE))


def hits(images: int) -> int:
    """At least enough for 31 members and 20 unverified predictors, with some choice."""
    return _in_proportion(images, 64, 200)


def whitening_windows(images: int) -> int:
    return _in_proportion(images, 50_000, 1_000_000)


def components(images: int) -> int:
    return _in_proportion(images, 200, 2000)


def samples_per_component(images: int) -> int:
    return _in_proportion(images, 200, 500)


def survivors(images: int) -> int:
    """About a quarter of the survivors turn out to be duplicates, and 50 should remain."""
    return min(images, _in_proportion(images, 80, 1000))
