"""A stand-in for PyTorch plays the GPUs."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from findling.stages.backbone import devices


@pytest.fixture
def machine(monkeypatch):
    """Gives a fresh `devices`, on GPUs that each fail at the named step, or at none."""

    def having(*failures):
        def attempt(step, gpu):
            if failures[gpu] == step:
                raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")

        def properties(gpu):
            attempt("start", gpu)
            return SimpleNamespace(total_memory=11e9)

        def ones(*shape, device):
            attempt("compute", int(device.removeprefix("cuda:")))
            return np.ones(shape)

        cuda = SimpleNamespace(device_count=lambda: len(failures), get_device_properties=properties)
        monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, ones=ones))
        monkeypatch.setattr("shutil.which", str)
        fresh = runpy.run_path(devices.__file__)
        fresh["gpu_workers"].__globals__["has_torch"] = lambda: True
        return SimpleNamespace(**fresh)

    return having


@pytest.mark.parametrize("failure", ["start", "compute"])
def test_a_gpu_that_cannot_be_used_gives_way_to_the_cpu(machine, failure, caplog):
    here = machine(failure)
    assert here.gpu_workers() == 0
    assert here.own_device() == "cpu"
    (said,) = caplog.messages
    assert "no kernel image is available. If no GPU works, the CPU is used." in said


def test_only_gpus_that_work_get_workers(machine):
    here = machine("compute", None, "start")
    assert (here.gpu_workers(), here.own_device()) == (5, "cuda:1")
    assert machine(None, None).gpu_workers() == 10


def test_a_pytorch_that_does_not_load_gives_way_too(machine, monkeypatch, caplog):
    here = machine()
    monkeypatch.setitem(sys.modules, "torch", None)
    assert here.gpu_workers() == 0
    assert "the CPU is used" in caplog.text
