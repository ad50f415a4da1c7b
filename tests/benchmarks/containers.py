"""Shards against loose files on MinIO, a long video against a short one, and listing at scale.

Runs use the tests' tiny network, so that reading is a far larger share of them than of a real one.
"""

import argparse
import os
import random
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

import findling
from findling.stages.sources.listing import list_source
from support import samples
from support.command import FINDLING
from support.containers import write_tar, write_video, write_zip
from support.flaky_proxy import flaky_proxy
from support.measure import SHARED_DATA, machine, print_result
from support.s3 import s3_server

SHARD_IMAGES = 250


def timed(function, *arguments, **options):
    started = time.monotonic(), time.process_time()
    function(*arguments, **options)
    seconds, cpu_seconds = time.monotonic() - started[0], time.process_time() - started[1]
    return {"seconds": round(seconds, 1), "cpu_seconds": round(cpu_seconds, 1)}


def shards(folder, settings):
    """The stores are on disk, so that every request to MinIO is one for the source."""
    paths = sorted((SHARED_DATA / "voc/images").iterdir())
    random.Random(0).shuffle(paths)
    (folder / "shards").mkdir()
    for first in range(0, len(paths), SHARD_IMAGES):
        members = ((path.name, path.read_bytes()) for path in paths[first:][:SHARD_IMAGES])
        write_tar(folder / f"shards/{first:05d}.tar", members)
    options, figures = {"settings": settings, "workers": 0}, {}
    findling.discover(samples.write_pictures(folder / "few", range(9)), folder / "warm", **options)
    with s3_server(folder / "s3") as server, flaky_proxy(server.endpoint, 0, seed=0) as proxy:
        if not server.is_minio:
            raise SystemExit("This needs `minio` on PATH; see .ci/install-servers.")
        os.environ.update(server.environment | {"AWS_ENDPOINT_URL": proxy.endpoint})
        bucket = f"s3://{server.new_bucket()}"
        server.filesystem().put(f"{paths[0].parent}/", f"{bucket}/loose/", recursive=True)
        server.filesystem().put(f"{folder}/shards/", f"{bucket}/shards/", recursive=True)
        for name, kind in (("shards", "shards"), ("loose", "loose"), ("unchanged", "shards")):
            proxy.requests = 0
            cost = timed(findling.discover, f"{bucket}/{kind}", folder / f"{kind}.zarr", **options)
            figures[name] = cost | {"requests": proxy.requests}
    ratios = {name: round(figures["shards"][name] / n, 3) for name, n in figures["loose"].items()}
    return {"images": len(paths), **figures, "shards_over_loose": ratios}


def video(folder, settings):
    """Each run is a process of its own, on 320 × 240 pixels at 10 frames a second."""
    figures = {}
    for name, minutes in (("warm-up", 0.1), ("short", 1), ("long", 10)):
        scenes = (samples.picture(n)[0].resize((320, 240)) for n in range(int(60 * minutes)))
        frames = (np.roll(scene, step, 1) for scene in scenes for step in range(10))
        path = write_video(folder / f"{name}.mp4", frames, codec="mpeg4", keyframes=250)
        words = ["discover", path, folder / name, "--workers=0", *samples.set_options(settings)]
        run = subprocess.Popen([*FINDLING, *map(str, words)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(run.pid, 0)
        figures[name] = {
            "frames_read": findling.status(folder / name).images.ok if status == 0 else "failed",
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_megabytes": round(usage.ru_maxrss / 1e3),
        }
    return figures


def listing(folder, _settings, shards=5, members=4000):
    """WebDataset shards with a label beside each image, the same as ZIPs, and one-page TIFFs."""
    names = [(f"{n:08d}.{kind}", b"x") for n in range(members) for kind in ("jpg", "cls")]
    tifffile.imwrite(folder / "0.tif", np.zeros((64, 64), np.uint16))
    firsts = [write_tar(folder / "0.tar", names), write_zip(folder / "0.zip", names)]
    figures = {}
    for first, copies in zip([*firsts, folder / "0.tif"], (shards, shards, members), strict=True):
        (source := folder / first.suffix[1:]).mkdir()
        for number in range(copies):
            os.link(first, source / f"{number}{first.suffix}")
        started = time.process_time()
        known = list_source(str(source))
        middle = time.process_time()
        list_source(str(source), known=known)
        each = 1e6 / len(known.files)
        figures[source.name] = {
            "images": len(known.files),
            "microseconds_each": round((middle - started) * each),
            "when_unchanged": round((time.process_time() - middle) * each),
        }
        shutil.rmtree(source)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"peak_megabytes": round(peak / 1e3)}


def main():
    parts = {"shards": shards, "video": video, "listing": listing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    with tempfile.TemporaryDirectory(prefix="findling-") as name:
        settings = samples.tiny_settings(samples.write_tiny_model(Path(name, "model")))
        print_result(machine=machine(), **part(Path(name), settings))


if __name__ == "__main__":
    main()
