"""Time `--method context` on the VOC images of six classes, and score its clusters.

    python tests/benchmarks/context_voc.py ../shared/data STORE [more options of discover]

Times cover only what this run had to compute, so give a new STORE for the whole cost.
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

import findling

CLASSES = ["bus", "diningtable", "horse", "motorbike", "sofa", "train"]


def measure(command):
    """Return the wall seconds, the process tree's CPU seconds, and the largest process's bytes."""
    started, cpu, peak = time.monotonic(), {}, 0
    with subprocess.Popen(command) as run:
        root = psutil.Process(run.pid)
        while run.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [root, *root.children(recursive=True)]:
                    cpu[process.pid] = sum(process.cpu_times()[:2])
                    peak = max(peak, process.memory_info().rss)
            time.sleep(0.25)
    if run.returncode:
        sys.exit(run.returncode)
    return time.monotonic() - started, sum(cpu.values()), peak


def main(data, store, *options):
    voc = Path(data) / "voc"
    discover = [sys.executable, "-m", "findling.pipeline.cli", "discover", "--method=context"]
    wall, cpu, peak = measure([*discover, voc / "six_classes.txt", store, "--workers=2", *options])
    print(f"wall {wall / 60:.1f} min, CPU {cpu / 60:.1f} min, largest process {peak / 1e9:.2f} GB")
    status = findling.status(store)
    for stage in status.stages:
        print(f"  {stage.name:13}{stage.core_seconds:7.0f} s in tasks")
    if status.state != "complete":
        return
    (last,) = findling.inspect(store, "verification")[0].rounds
    count = last.totals["verifications"]
    print(
        f"{count:.0f} verifications: {last.totals['cpu_seconds'] / count:.3f} CPU-s and "
        f"{last.totals['cells'] / count:.0f} cells each"
    )
    curves = findling.evaluate(
        store, [voc / "truth", voc / "more_truth"], classes=CLASSES
    ).purity_coverage
    for name, curve in curves.named_curves().items():
        print(
            f"{name:38} area {curve.area:.1f} ({curve.area_to_half:.1f} to half), "
            f"mean purity {curve.purity[-1]:.1f}, coverage {curve.coverage[-1]:.1f}"
        )
    ratio = curves.verified.area / curves.shuffled_area
    print(f"shuffled labels: area {curves.shuffled_area:.1f}; verified is {ratio:.2f} times that")


if __name__ == "__main__":
    main(*sys.argv[1:])
