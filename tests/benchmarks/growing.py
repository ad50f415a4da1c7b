"""Adding images to a finished store, against its first run. Whole commands, start-up included.

The added images' names sort all through the others'.
"""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import findling
from support.measure import SHARED_DATA, machine, measured_findling, print_result


def categories(store):
    """Return each confident object's category, by its image's key and its rank there."""
    results = findling.open(store)
    return {
        (image.key, rank): found.category
        for image in results.images()
        for rank, found in enumerate(image.objects)
        if found.score >= results.label_score
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SHARED_DATA / "voc/images")
    parser.add_argument("--first", type=int, default=500)
    parser.add_argument("--added", type=int, default=50)
    options = parser.parse_args()
    paths = sorted(options.images.iterdir())[: options.first + options.added]
    added = paths[:: len(paths) // options.added][: options.added]
    findling.prepare()

    with tempfile.TemporaryDirectory() as scratch:
        source, store, copy = (Path(scratch, name) for name in ("source", "store", "copy"))
        source.mkdir()
        for path in set(paths) - set(added):
            shutil.copy(path, source)
        first = measured_findling("discover", source, store)
        before = categories(store)
        shutil.copytree(store, copy)
        for path in added:
            shutil.copy(path, source)
        runs = {
            "grown": (store, measured_findling("discover", source, store)),
            "frozen": (copy, measured_findling("discover", source, copy, "--frozen")),
        }
        figures = {}
        for name, (where, run) in runs.items():
            after = categories(where)
            kept = Counter(after[each] == before[each] for each in before.keys() & after.keys())
            figures[name] = {
                "run": run,
                "share_of_first": round(run.seconds / first.seconds, 3),
                "categories_kept": len((set(before.values()) & set(after.values())) - {-1}),
                "objects_in_the_same_category": round(kept[True] / kept.total(), 3),
            }
    count = len(set(before.values()) - {-1})
    print_result(machine=machine(), first=first, first_categories=count, **figures)


if __name__ == "__main__":
    main()
