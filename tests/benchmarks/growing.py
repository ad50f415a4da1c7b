"""Adding images to a finished store: what it costs, and whether objects keep their categories.

`cost` adds a tenth, with and without --frozen, against the first run: whole commands, start-up
included. `steps` grows a collection by half in five steps. An exported object is found again if
an exported box of the later run has an IoU of 0.5 with it, and uncategorised counts as a category.
The added images' names sort all through the others'.
"""

import argparse
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

import findling
from benchmarks.accuracy import SETS, matched
from support.measure import SHARED_DATA, machine, measured_findling, print_result

STEPS = 5


def exported(store):
    results = findling.open(store)
    return {image.key: image.objects for image in results.images(results.label_score)}


def category_ids(objects):
    return {found.category for own in objects.values() for found in own} - {-1}


def compare(before, after):
    pairs = [
        (old[row].category, after[key][column].category)
        for key, old in before.items()
        for row, column in matched([o.box for o in old], [o.box for o in after[key]])
    ]
    return {
        "objects": sum(map(len, before.values())),
        "found_again": len(pairs),
        "share_in_the_same_category": round(sum(a == b for a, b in pairs) / max(len(pairs), 1), 3),
        "categories_before": len(category_ids(before)),
        "categories_kept": len(category_ids(before) & category_ids(after)),
        "categories_after": len(category_ids(after)),
    }


def add(paths, source):
    for path in paths:
        (source / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, source / path.parent.name)


def cost(paths, folder, workers):
    source, store, copy = (folder / name for name in ("source", "store", "copy"))
    words = [] if workers is None else [f"--workers={workers}"]
    old = len(paths) * 10 // 11
    add(paths[:old], source)
    first = measured_findling("discover", source, store, *words)
    before, figures = exported(store), {"images": [old, len(paths)], "first": first}
    shutil.copytree(store, copy)
    add(paths[old:], source)
    for name, where, *more in [("grown", store), ("frozen", copy, "--frozen")]:
        run = measured_findling("discover", source, where, *words, *more)
        figures[name] = {"run": run, "share_of_first": round(run.seconds / first.seconds, 3)}
        figures[name] |= compare(before, exported(where))
    return figures


def steps(paths, folder, workers):
    sizes, states = np.linspace(len(paths) / 1.5, len(paths), 1 + STEPS).round().astype(int), []
    for start, stop in pairwise([0, *sizes]):
        add(paths[start:stop], folder / "source")
        findling.discover(folder / "source", folder / "store", workers=workers)
        states.append(exported(folder / "store"))
    return {
        "images": sizes.tolist(),
        "first_to_last": compare(states[0], states[-1]),
        "each_step": [compare(*pair)["share_in_the_same_category"] for pair in pairwise(states)],
    }


def main():
    cases = {"cost": cost, "steps": steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="voc")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--images", type=int, default=550, help="at the end, at most")
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--seed", type=int, default=0, help="of the order in which images arrive")
    options, figures = parser.parse_args(), {}
    paths = sorted(p for p in (options.data / SETS[options.set][0]).rglob("*") if p.is_file())
    np.random.default_rng(options.seed).shuffle(paths)
    findling.prepare()
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = cases[name](paths[: options.images], Path(folder), options.workers)
    print_result(set=options.set, **figures, machine=machine())


if __name__ == "__main__":
    main()
