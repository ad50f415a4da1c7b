"""Time and memory of whole commands, for the benchmarks."""

import contextlib
import json
import os
import platform
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from support.command import FINDLING

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
CORES = len(psutil.Process().cpu_affinity()) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@dataclass(frozen=True)
class Measured:
    seconds: float
    largest_process_gb: float
    others_busy: float
    """The share of the machine's cores that other programs took meanwhile."""
    cpu_seconds: float


def _busy_seconds():
    times = psutil.cpu_times()
    return sum(times) - times.idle - getattr(times, "iowait", 0)


def measured(command):
    """Run a command to its end, watching every process that it starts."""
    started, busy_before, peak, spent = time.monotonic(), _busy_seconds(), 0, {}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        root = psutil.Process(process.pid)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
                break
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in (root, *root.children(recursive=True)):
                    peak = max(peak, member.memory_info().rss)
                    spent[member.pid] = sum(member.cpu_times()[:2])
    seconds = time.monotonic() - started
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    others = (_busy_seconds() - busy_before - sum(spent.values())) / (seconds * os.cpu_count())
    cpu = round(sum(spent.values()), 1)
    return Measured(round(seconds, 1), round(peak / 1e9, 2), round(max(others, 0), 2), cpu)


def measured_findling(*words):
    return measured([*FINDLING, *words])


def machine():
    description = {"cores": CORES, "processor": platform.processor() or platform.machine()}
    with contextlib.suppress(OSError, KeyError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts = {
            name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)
        }
        wanted = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "avx512_bf16", "fma")
        flags = [flag for flag in wanted if flag in facts["flags"].split()]
        description |= {"processor": facts["model name"], "flags": flags}
    return description


def print_result(**figures):
    print(json.dumps(figures, default=vars))
