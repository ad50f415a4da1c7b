"""Part of `faults`: a grown, frozen and named store grows again, on a disk that fills up.

The disk fills at a seeded point of the run. `clean` must then work with no room at all. After
space is freed, `verify` and `resume` must give what an unbroken run gives, with every earlier id
and name. The disk is a tmpfs in a private mount namespace, or else a simulated quota.
"""

import contextlib
import dataclasses
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import findling
from support import samples, small_disk
from support.named_store import grown_frozen_named

_PRIVATE = ["unshare", "--user", "--map-root-user", "--mount"]
_MOUNT = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs"]


def fill(disk, named, limited, room):
    """Return the stage in which the disk filled, and the bytes that `clean` then freed."""
    with limited(disk, room):
        try:
            findling.resume(named.store, frozen=True, workers=0)
        except findling.FindlingError as error:
            if "Free some space" not in error.remedy:
                raise
            place = error.cause.partition(f"{named.store}/")[2]
        else:
            raise SystemExit(f"A run fitted into {room} bytes.")
    with limited(disk, 0):
        freed = findling.clean(named.store).bytes
    return place.partition("/")[0] if "/" in place else "(root)", freed


def trials(folder, count, seed, *, is_mounted):
    disk, limited = folder / "disk", small_disk.ballast if is_mounted else small_disk.quota
    settings = samples.tiny_settings(samples.write_tiny_model(folder / "model"))
    original = grown_frozen_named(folder, settings)
    before = original.identities()
    samples.write_pictures(original.source, range(30, 36))
    named = dataclasses.replace(original, store=disk / "store")

    def stored():
        sizes = [path.stat().st_size for path in disk.rglob("*") if path.is_file()]
        return shutil.disk_usage(disk).used if is_mounted else sum(sizes)

    shutil.copytree(original.store, named.store)
    findling.resume(named.store, frozen=True, workers=0)
    at_last, expected = stored(), named.identities()
    chance, stages, freed, different = random.Random(seed), [], [], []
    for trial in range(count):
        shutil.rmtree(named.store)
        shutil.copytree(original.store, named.store)
        if trial % 4:  # or it would always fill in `features`, whose scratch outweighs the rest
            findling.resume(named.store, frozen=True, until="features", workers=0)
        room = int((at_last - stored()) * 0.9 * (trial + chance.random()) / count)
        stage, cleaned = fill(disk, named, limited, room)
        damaged = findling.verify(named.store).damaged
        findling.resume(named.store, frozen=True, workers=0)
        after = named.identities()
        is_kept = all(before[part].items() <= after[part].items() for part in ("images", "objects"))
        if damaged or after != expected or not is_kept:
            different.append(f"full disk {trial}")
        stages.append(stage)
        freed.append(cleaned)
    kind = "tmpfs" if is_mounted else "simulated"
    return {"disk": kind, "filled_in": stages, "clean_freed_bytes": freed, "different": different}


def _can_mount(place):
    with contextlib.suppress(FileNotFoundError):
        return not subprocess.run([*_PRIVATE, *_MOUNT, place], capture_output=True).returncode
    return False


def measure(count, seed):
    if not count:
        return {"different": []}
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "disk").mkdir()
        if not _can_mount(f"{name}/disk"):
            return trials(Path(name), count, seed, is_mounted=False)
        command = [*_PRIVATE, sys.executable, "-m", __name__, name, str(count), str(seed)]
        return json.loads(subprocess.check_output(command))


if __name__ == "__main__":  # as `measure` starts it, within the namespace
    subprocess.run([*_MOUNT, f"{sys.argv[1]}/disk"], check=True)
    print(json.dumps(trials(Path(sys.argv[1]), *map(int, sys.argv[2:]), is_mounted=True)))
