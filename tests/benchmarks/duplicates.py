"""Near-duplicates: what is found and wrongly joined among real images, or the cost at scale.

With --images, the thumbnails are made up and held in memory, so one pass over a store is left out.
The baseline compares all pairs by one dot product each, and is scaled up from a sample.
"""

import argparse
import time
import tracemalloc

import numpy as np
from scipy import fft

from findling.stages.decoding.images import decode
from findling.stages.duplicates.comparison import cropped
from findling.stages.duplicates.grouping import duplicate_groups
from findling.storage_schemas.schemas.common import THUMBNAIL, TINT
from support.copies import EDITS, Thumbnails, as_jpeg, groups_of
from support.measure import SHARED_DATA, machine, print_result

FOLDERS = ("aquarium", "blood", "caltech", "coco", "flowers", "voc")
CLUMP = 5000


def accuracy():
    """Every tenth image gets every edit. Each copy is judged alone, so that none helps another."""
    paths = sorted(path for name in FOLDERS for path in (SHARED_DATA / name).rglob("*.jpg"))

    def load(path):
        return decode(path.read_bytes(), at_least=300).image

    groups = groups_of(map(load, paths))
    names = [str(path.relative_to(SHARED_DATA)) for path in paths]
    originals, found = list(map(load, paths[::10])), {}
    for name, edit in EDITS.items():
        both = groups_of([*originals, *(as_jpeg(edit(image)) for image in originals)])
        found[name] = round(100 * np.mean(np.equal(*np.split(both, 2))), 1)
    joined = [(names[to], names[at]) for at, to in enumerate(groups) if at != to]
    print_result(images=len(paths), joined=joined, edited=len(originals), found_percent=found)


def made_up(count):
    """Noise with a photograph's spectrum. It ends in crops of the first 1%, and then a clump."""
    random, waves = np.random.default_rng(0), np.arange(32, dtype=np.float32)
    spectrum = 450 / np.maximum(np.hypot(waves, waves[:, None]), 1) ** 1.3
    basis = fft.idct(np.eye(32, dtype=np.float32), axis=0, norm="ortho")
    thumbnails = np.empty((count, 32, 32), np.uint8)
    for part in np.array_split(thumbnails, count // 1000):
        noise = (random.random(part.shape, np.float32) - 0.5) * 3.5 * spectrum
        part[:] = (128 + basis @ noise @ basis.T).clip(0, 255)
    copies = count // 100
    cuts = random.uniform(0, 0.06, (copies, 2, 2))
    crops = np.stack([1 - cuts.sum(axis=2), np.diff(cuts)[..., 0] / 2], axis=2).reshape(-1, 4)
    thumbnails[-CLUMP - copies : -CLUMP] = cropped(thumbnails[:copies], crops).clip(0, 255)
    thumbnails[-CLUMP:] = (thumbnails[-1] + random.normal(0, 1, (CLUMP, 32, 32))).clip(0, 255)
    return thumbnails, copies


def scale(count):
    thumbnails, copies = made_up(count)
    table = Thumbnails({THUMBNAIL: thumbnails, TINT: np.full((count, 8, 8, 2), 128, np.uint8)})
    duplicate_groups(Thumbnails({spec: rows[-9:] for spec, rows in table.arrays.items()}))
    tracemalloc.start()
    started = time.process_time()
    groups = duplicate_groups(table)
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    sample = thumbnails[:2000].reshape(2000, -1).astype(np.float32)
    started = time.process_time()
    sample @ sample.T
    baseline = (time.process_time() - started) * (count / len(sample)) ** 2
    distinct = count - CLUMP - copies
    print_result(
        machine=machine(),
        images=count,
        cpu_seconds=round(seconds, 1),
        peak_megabytes=round(peak / 1e6),
        crops_found_percent=round(100 * np.mean(groups[distinct:-CLUMP] == np.arange(copies)), 1),
        groups_of_the_clump=len(set(groups[-CLUMP:])),
        wrongly_joined=int(np.sum(groups[:distinct] != np.arange(distinct))),
        all_pairs_cpu_seconds=round(baseline),
        times_faster=round(baseline / seconds),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, help="How many to make up; at least 10,000.")
    count = parser.parse_args().images
    scale(count) if count else accuracy()


if __name__ == "__main__":
    main()
