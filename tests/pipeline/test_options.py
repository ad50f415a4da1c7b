import inspect
from dataclasses import asdict

import pytest

import findling
from findling.cluster.kubernetes import JobOptions


def test_an_unknown_keyword_is_an_error(tmp_path):
    with pytest.raises(TypeError, match="wrokers"):
        findling.discover(tmp_path, tmp_path / "store", wrokers=0)


def test_submit_has_every_field_of_a_job_with_its_default():
    parameters = inspect.signature(findling.submit).parameters
    defaults = {name: each.default for name, each in parameters.items()} | {"image": "f:1"}
    assert asdict(JobOptions("f:1")).items() <= defaults.items()
