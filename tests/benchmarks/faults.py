"""Kills runs, cuts them off from S3 and fills their disk, and compares them with unbroken runs.

`outages` and `full_disk` describe the last two. Kills come at seeded random moments. Their trials
alternate between disk and S3, where a share of requests fails, and between findling's own cluster
and an existing one. A trial gets several injected faults, each at a random point of a random stage,
and is resumed with 1 or 2 workers. The images and the network are tiny, so that stages take similar
times. The graph has several row blocks, so that faults land between iterations of the ranking.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import findling
from benchmarks import file_loss, full_disk, outages
from findling.pipeline.registry import load_method
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.store import stage_folder
from support import samples
from support.command import FINDLING, dask_cluster
from support.flaky_proxy import OUTAGES, flaky_proxy
from support.measure import print_result
from support.processes import background, wait_for
from support.s3 import s3_server

STAGES = [stage.name for stage in load_method("lod").stages()]
FAULTS = ("client SIGKILL", "client SIGINT", "client SIGTERM", "worker SIGKILL")
FAULTS_PER_TRIAL = 6


class Trial(contextlib.ExitStack):
    """One store, and whatever processes are working on it."""

    def __init__(self, source, store, settings, folder, rng, *, existing_cluster):
        super().__init__()
        self.source, self.store, self.settings = source, store, settings
        self.folder, self.rng, self.existing_cluster = folder, rng, existing_cluster
        self.run = self.cluster = self.log = None
        self.attempts = 0

    def start(self):
        """Make sure that a run is going: the first a `discover`, the others a `resume`."""
        if self.run is not None and self.run.poll() is None:
            return
        workers = self.rng.choice([1, 2])
        if self.existing_cluster and self.cluster is None:
            self.cluster = self.enter_context(dask_cluster(self.folder, 2))
        words = ["resume", self.store]
        try:
            findling.status(self.store)
        except findling.UsageError:  # killed before there was a store
            words = ["discover", self.source, self.store, *samples.set_options(self.settings)]
        words += [f"--scheduler={self.cluster[0]}" if self.cluster else f"--workers={workers}"]
        self.attempts += 1
        self.log = self.folder / f"run-{self.attempts}.log"
        self.run = self.enter_context(background([*FINDLING, *words], self.log))

    def is_past(self, stage):
        text = self.log.read_text()
        return f"{stage}: done" in text or f"{stage}: up to date" in text

    def reach(self, stage, units):
        """Wait until the run is in a stage, and has begun to store that many more of its units."""
        files, index = Files(self.store), STAGES.index(stage.name)
        known, deadline = set(files.names(stage_folder(stage))), time.monotonic() + 600
        while self.run.poll() is None and not self.is_past(stage.name):
            if self.is_past(STAGES[index - 1]) if index else files.names():
                seen = set(files.names(stage_folder(stage))) - {"zarr.json"}
                if len(seen - known) >= units:
                    return
            if time.monotonic() > deadline:
                raise SystemExit(f"The run hung:\n{self.log.read_text()}")
            time.sleep(0.02)

    def inject(self, fault):
        """Return the stage that the fault landed in, or None if there was nothing left to hit."""
        left = [stage for stage in STAGES if not self.is_past(stage)]
        role, name = fault.split()
        targets = self._targets(role)
        if not left or not targets or self.run.poll() is not None:
            return None
        os.kill(self.rng.choice(targets), getattr(signal, name))
        if role == "scheduler":
            self.cluster = None
        if role != "worker":  # the run must outlive a worker, and must not outlive the others
            self.run.wait(300)
        return left[0]

    def _targets(self, role):
        if role == "client":
            return [self.run.pid]
        if self.cluster:
            _, scheduler, workers = self.cluster
            alive = [worker.pid for worker in workers if worker.poll() is None]
            return [scheduler.pid] if role == "scheduler" else alive * (len(alive) > 1)
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.run.pid).children(recursive=True)
            return [p.pid for p in children if p.ppid() != self.run.pid]
        return []

    def finish(self):
        self.start()
        wait_for(lambda: self.run.poll() is not None, "the run to end", log=self.log, timeout=900)
        if self.run.returncode:
            raise SystemExit(f"The resumed run failed:\n{self.log.read_text()}")


def inject_faults(trial, stages, faults):
    """Yield the stage and the kind of each fault that lands, then let the run finish."""
    kinds = (*FAULTS, "scheduler SIGKILL") if trial.existing_cluster else FAULTS
    # The ranking twice as often, for faults in the middle of its iterations.
    choices = [*stages, stages[STAGES.index("ranking")]]
    for stage in sorted(trial.rng.sample(choices, faults), key=stages.index):
        trial.start()
        trial.reach(stage, trial.rng.randrange(min(stage.units_total, 5) + 1))
        if trial.run.poll():
            raise SystemExit(f"A run failed without an injected fault:\n{trial.log.read_text()}")
        time.sleep(trial.rng.random() * min(stage.core_seconds / stage.rounds, 0.3))
        fault = trial.rng.choice(kinds)
        if landed_in := trial.inject(fault):
            yield landed_in, fault
    trial.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--failure-rate", type=float, default=0.05, help="of S3 requests")
    parser.add_argument(
        "--outages", nargs="*", choices=OUTAGES, default=["refused", "internal_error", "slow_down"]
    )
    parser.add_argument("--outage-seconds", type=float, default=120, help="of each run's longest")
    parser.add_argument("--full-disks", type=int, default=8)
    parser.add_argument("--every-lost-file", type=int, default=1, help="run only every nth trial")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(s3_server(folder / "s3"))
        proxy = stack.enter_context(
            flaky_proxy(server.endpoint, options.failure_rate, options.seed)
        )
        os.environ.update(server.environment, AWS_ENDPOINT_URL=proxy.endpoint)
        os.environ["FINDLING_CACHE"] = str(folder / "cache")
        bucket = f"s3://{server.new_bucket()}"
        pictures = samples.write_pictures(folder / "pictures", range(140))
        server.filesystem().put(f"{pictures}/", f"{bucket}/pictures/", recursive=True)
        settings = samples.tiny_settings(samples.write_tiny_model(folder / "model"))
        settings |= {"matching.block_images": 70}
        places = {"disk": str(folder), "s3": bucket}

        def trial(name, place, existing_cluster=False):
            (folder / name).mkdir()
            where = (f"{places[place]}/pictures", f"{places[place]}/{name}/store")
            rng = random.Random(f"{options.seed} {name}")
            return Trial(*where, settings, folder / name, rng, existing_cluster=existing_cluster)

        with trial("unbroken", "disk") as reference:
            reference.finish()
        stages = findling.status(reference.store).stages
        expected = samples.objects_by_key(reference.store)

        landed, different, trials = [], [], 0
        while len(landed) < options.kills:
            place = ("disk", "s3")[trials % 2]
            faults = min(FAULTS_PER_TRIAL, -(-options.kills // 2), options.kills - len(landed))
            with trial(f"trial-{trials}", place, trials % 4 in (1, 2)) as faulty:
                hits = [(place, *hit) for hit in inject_faults(faulty, stages, faults)]
            is_same = samples.objects_by_key(faulty.store) == expected
            if not is_same or findling.verify(faulty.store).damaged:
                different.append(trials)
            print(f"trial {trials}: {'DIFFERENT' if trials in different else 'identical'}", hits)
            landed, trials = landed + hits, trials + 1

        os.environ.update(server.environment)  # from now on, no failures but the planned ones
        survived = outages.outlast_all(
            options.outages, options.outage_seconds, server, bucket, settings, expected, folder
        )
        different += [kind for kind, outcome in survived.items() if not outcome["identical"]]
    filled = full_disk.measure(options.full_disks, options.seed)
    lost = file_loss.measure(options.every_lost_file)
    different += [*filled["different"], *lost["wrong"]]

    by_place, by_stage, by_fault = (Counter(hit[part] for hit in landed) for part in range(3))
    print_result(
        kills=len(landed),
        stores=trials,
        different_stores=different,
        by_place=by_place,
        by_stage={stage: by_stage[stage] for stage in STAGES},
        by_fault=by_fault,
        s3_server="minio" if server.is_minio else "moto",
        s3_requests=proxy.requests,
        s3_faults=proxy.faults,
        outages=survived,
        full_disks=filled,
        lost_files=lost,
    )
    raise SystemExit(1 if different else 0)


if __name__ == "__main__":
    main()
