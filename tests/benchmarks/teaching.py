"""Teaches each domain with `teach.json`, and scores it on `rest.json`.

The parts are `taught`, with all those labels; `like`, from a store of the taught images alone; and
`curve`, with a few examples of each class and `--partial`.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import correlation, fmean

import findling
from benchmarks.accuracy import DOMAINS, matched, means
from support.measure import SHARED_DATA, machine, print_result

MIN_BOXES = 5
EXAMPLES = (1, 5, 10)


def true_objects(path):
    """Return each image's (box, class) pairs, by its file's name."""
    coco = json.loads(path.read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    keys = {image["id"]: Path(image["file_name"]).name for image in coco["images"]}
    objects = {key: [] for key in keys.values()}
    for each in coco["annotations"]:
        x, y, width, height = each["bbox"]
        if not each["iscrowd"]:
            box = (x, y, x + width, y + height)
            objects[keys[each["image_id"]]].append((box, names[each["category_id"]]))
    return objects


def scored(store, rest, names=None):
    truth = true_objects(rest)
    boxes = Counter(name for objects in truth.values() for _, name in objects)
    scores = findling.evaluate(store, rest, names=names)
    found = Counter(findling.open(store).objects()["key"])
    counts = [[found[key] for key in truth], [len(objects) for objects in truth.values()]]
    common = [name for name, count in boxes.items() if count >= MIN_BOXES]
    return {
        "map50": round(fmean(scores.ap50_by_class.get(name, 0) for name in common), 1),
        "f1": round(scores.f1, 1),
        "count_correlation": round(correlation(*counts), 3) if any(counts[0]) else 0,
    }


def best_naming(store, rest, out):
    """Write a names file that gives each category the commonest class of its exported objects."""
    truth, votes = true_objects(rest), defaultdict(Counter)
    for image in findling.open(store).images(0.5):
        true = truth.get(image.key, [])
        for row, hit in matched([each.box for each in image.objects], [box for box, _ in true]):
            votes[image.objects[row].category][true[hit][1]] += 1
    out.write_text(json.dumps({"names": {c: v.most_common(1)[0][0] for c, v in votes.items()}}))
    return out


def some_examples(labels, count, out):
    """Write up to `count` random boxes of each class."""
    coco, kept = json.loads(labels.read_text()), defaultdict(list)
    for each in random.Random(0).sample(coco["annotations"], len(coco["annotations"])):
        if not each["iscrowd"] and len(kept[each["category_id"]]) < count:
            kept[each["category_id"]].append(each)
    out.write_text(json.dumps(coco | {"annotations": [a for own in kept.values() for a in own]}))
    return out


def images_of(labels, images, folder):
    folder.mkdir()
    for key in true_objects(labels):
        shutil.copy(images / key, folder)
    return folder


def timed(function, *arguments, **options):
    started = time.monotonic()
    result = function(*arguments, **options)
    return result, round(time.monotonic() - started, 1)


def measure(domain, plain, work, parts, workers):
    images, labels, rest = (domain / name for name in ("images", "teach.json", "rest.json"))
    is_new = not plain.exists()
    _, seconds = timed(findling.discover, images, plain, workers=workers)
    figures = {"untaught": scored(plain, rest, best_naming(plain, rest, work / "names.json"))}
    if "taught" in parts:
        store = shutil.copytree(plain, work / "taught")
        classes, teaching = timed(findling.teach, store, labels, workers=workers)
        said = fmean(each.ap50 for each in classes if each.ap50 is not None)
        figures["taught"] = scored(store, rest) | {"held_back_ap50": round(said, 1)}
        if is_new:
            figures["seconds"] = {"discover": seconds, "teach": teaching}
    if "like" in parts:
        findling.discover(images_of(labels, images, work / "few"), work / "model", workers=workers)
        findling.teach(work / "model", labels, workers=workers)
        others = images_of(rest, images, work / "others")
        findling.discover(others, work / "like", like=work / "model", workers=workers)
        figures["like"] = scored(work / "like", rest)
    for count in EXAMPLES if "curve" in parts else ():
        store = shutil.copytree(plain, work / f"partial-{count}")
        examples = some_examples(labels, count, work / "examples.json")
        findling.teach(store, examples, partial=True, workers=workers)
        figures[f"partial_{count}"] = scored(store, rest)
    return {f"{part}_{name}": value for part, own in figures.items() for name, value in own.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["taught", "like", "curve"]
    parser.add_argument("--sets", nargs="+", choices=DOMAINS, default=DOMAINS)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--stores", type=Path, help="keep the untaught stores, and reuse them")
    parser.add_argument("--keep", type=Path, help="keep the other stores here")
    parser.add_argument("--workers", type=int)
    options, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.sets:
            (work := (options.keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
            plain = options.stores / name if options.stores else work / "plain"
            domain = SHARED_DATA / "domains" / name
            figures[name] = measure(domain, plain, work, options.parts, options.workers)
            print(name, figures[name], file=sys.stderr)
    print_result(**figures, domains=means(list(figures.values())), machine=machine())


if __name__ == "__main__":
    main()
