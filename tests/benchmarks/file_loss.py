"""Empties or deletes each file of a grown, frozen and named store in turn, and mends the store.

After `verify` and `resume`, every image id, object id, category id and name must be what it was.
"""

import re
import shutil
import tempfile
from pathlib import Path

import findling
from support import samples
from support.measure import print_result
from support.named_store import grown_frozen_named

HARMS = {"emptied": lambda path: path.write_bytes(b""), "deleted": Path.unlink}


def kinds_of_file(store):
    """Return one file of each kind. Files that differ only in hashes and numbers are alike."""
    names = sorted(path.relative_to(store).as_posix() for path in samples.files_below(store))
    return list({re.sub(r"[0-9a-f]{12}|-\d{6}", "", name): name for name in names}.values())


def outcome(named, original, expected, name, harm):
    """Return what went wrong when a file of a copy of `original` was harmed, or ""."""
    shutil.rmtree(named.store, ignore_errors=True)
    shutil.copytree(original, named.store)
    HARMS[harm](named.store / name)
    try:
        if not findling.verify(named.store).damaged:
            return "verify saw nothing"
        if findling.resume(named.store, workers=0).state != "complete":
            return "resume did not finish"
        if findling.verify(named.store).damaged:
            return "still damaged"
        return "" if named.identities() == expected else "other ids or names"
    except findling.FindlingError as error:
        return str(error)


def lose_each_file(folder, settings, every=1):
    """Return the number of trials, and those that went wrong."""
    named = grown_frozen_named(folder, settings)
    expected, original = named.identities(), named.store.rename(folder / "original")
    trials = [(name, harm) for name in kinds_of_file(original) for harm in HARMS][::every]
    outcomes = {
        f"{name} {harm}": outcome(named, original, expected, name, harm) for name, harm in trials
    }
    return len(trials), {trial: problem for trial, problem in outcomes.items() if problem}


def measure(every):
    with tempfile.TemporaryDirectory() as folder:
        settings = samples.tiny_settings(samples.write_tiny_model(Path(folder, "model")))
        trials, wrong = lose_each_file(Path(folder), settings, every)
    return {"trials": trials, "wrong": wrong}


if __name__ == "__main__":
    print_result(**measure(1))
