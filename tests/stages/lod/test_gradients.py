"""The hand-written backward passes, against central differences in float64."""

import numpy as np
import pytest

from findling.stages.lod.head.network import (
    Outputs,
    Parameters,
    decode_boxes,
    forward,
)
from findling.stages.lod.training import losses
from findling.stages.lod.training.examples import IGNORE_LABEL, PATCH, Targets
from support.random_head import initial_tensors

GRID, CHANNELS, STEP = (6, 9), 16, 1e-6


def slope(function, values, direction):
    return (function(values + STEP * direction) - function(values - STEP * direction)) / (2 * STEP)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def targets():
    labels = np.zeros(np.multiply(GRID, PATCH), np.uint8)
    labels[5:50, 10:60], labels[30:80, 50:110], labels[:20, 90:] = 1, 2, IGNORE_LABEL
    return Targets.of(labels)


@pytest.mark.parametrize("grid", [GRID, (3, 2)])
def test_the_gradient_of_every_tensor(grid, random):
    tensors = {
        name: values + random.normal(0, 0.05, values.shape)
        for name, values in initial_tensors(CHANNELS, random).items()
    }
    features = random.normal(size=(*grid, CHANNELS))
    parameters = Parameters(tensors, is_training=True)
    output, backward = forward(parameters, features)
    probe = random.normal(size=output.shape)
    backward(probe)
    for name, values in tensors.items():

        def value(changed, name=name):
            return np.vdot(probe, forward(Parameters(tensors | {name: changed}), features)[0])

        direction = random.normal(size=values.shape) / values.size**0.5
        expected = slope(value, values, direction)
        found = np.vdot(parameters.gradients[name], direction)
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("field", Outputs._fields)
def test_the_gradient_of_the_loss(field, targets, random):
    output = random.normal(size=(targets.labels.size, 127))
    (weights,) = losses.weigh_batch([targets], 0.15, random)

    def value(changed):
        if field != "log_distances":
            return losses.total_loss(changed, targets, weights)[0]
        boxes = decode_boxes(Outputs.of(changed).log_distances, GRID)[0]
        return losses.box_loss(boxes, targets.boxes, weights.box)[0]

    direction = np.zeros_like(output)
    columns = getattr(Outputs.of(direction), field)
    columns[:] = random.normal(size=columns.shape)
    found = np.vdot(losses.total_loss(output, targets, weights)[1], direction)
    assert found == pytest.approx(slope(value, output, direction), rel=1e-4)


def test_an_ignored_patch_is_taught_no_box_and_no_confidence(targets, random):
    (weights,) = losses.weigh_batch([targets], 0.15, random)
    output = random.normal(size=(targets.labels.size, 127))
    gradients = Outputs.of(losses.total_loss(output, targets, weights)[1])
    ignored = targets.labels == IGNORE_LABEL
    assert ignored.any()
    assert not gradients.log_distances[ignored].any()
    assert not gradients.confidence_logits[ignored].any()
    assert gradients.confidence_logits[~ignored].all()
