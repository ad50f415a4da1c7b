import numpy as np
import pytest
from scipy.special import ndtr, softmax

from findling.stages.backbone.conversion import convert
from findling.stages.backbone.dinov2 import Transformer, _dither
from findling.stages.kernels import transformer as kernels

WIDTH, HEADS = 32, 2
CONFIG = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "layer_norm_eps": 1e-6,
}
LAYER = "encoder.layer.0"


def random_tensors(random):
    shapes = {
        **{f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")},
        "attention.output.dense": (WIDTH, WIDTH),
        "mlp.fc1": (4 * WIDTH, WIDTH),
        "mlp.fc2": (WIDTH, 4 * WIDTH),
        "norm1": (WIDTH,),
        "norm2": (WIDTH,),
    }
    shapes = {f"{LAYER}.{name}": shape for name, shape in shapes.items()}
    shapes |= {"layernorm": (WIDTH,), "embeddings.patch_embeddings.projection": (WIDTH, 3, 2, 2)}
    tensors = {f"{LAYER}.layer_scale{n}.lambda1": random.uniform(0.5, 1, WIDTH) for n in (1, 2)}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = random.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        tensors[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    tensors["embeddings.position_embeddings"] = np.zeros((1, 5, WIDTH))
    tensors["embeddings.cls_token"] = np.zeros((1, 1, WIDTH))
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def plain_normal(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)


def plain_layer(x, tensors):
    def apply(name, x):
        weight, bias = (tensors[f"{LAYER}.{name}.{part}"] for part in ("weight", "bias"))
        return (x @ weight.T if weight.ndim == 2 else plain_normal(x) * weight) + bias

    queries, keys, values = (
        apply(f"attention.attention.{name}", apply("norm1", x)).reshape(*x.shape[:2], HEADS, -1)
        for name in ("query", "key", "value")
    )
    weights = softmax(np.einsum("iqhc,ikhc->ihqk", queries, keys) / (WIDTH / HEADS) ** 0.5, -1)
    attended = np.einsum("ihqk,ikhc->iqhc", weights, values).reshape(x.shape)
    x = x + apply("attention.output.dense", attended) * tensors[f"{LAYER}.layer_scale1.lambda1"]
    hidden = apply("mlp.fc1", apply("norm2", x))
    return x + apply("mlp.fc2", hidden * ndtr(hidden)) * tensors[f"{LAYER}.layer_scale2.lambda1"]


@pytest.mark.parametrize("count", [1, 16, 21])
@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-3), (True, 0.04)])
def test_a_layer_is_the_plain_one(count, int8, tolerance):
    random = np.random.default_rng(count)
    tensors, tokens = random_tensors(random), random.normal(size=(2, count, WIDTH))
    tokens[0, 0] *= 300  # as DINOv2's registers are
    own = tokens.astype(np.float32)
    Transformer(CONFIG, *convert(CONFIG, tensors, int8=int8)).run(own, range(1))
    expected = plain_layer(tokens, tensors)
    assert np.linalg.norm(own - expected) < tolerance * np.linalg.norm(expected - tokens)


def test_normalised_tokens_go_to_their_columns_alone():
    random = np.random.default_rng(0)
    tokens, norm = random.normal(2, 3, (5, 32)).astype("f4"), random.random((2, 32), "f4")
    out = np.zeros((5, 80), np.float32)
    kernels.normalise(tokens, norm, 1e-6, out, 16)
    np.testing.assert_allclose(out[:, 16:48], plain_normal(tokens) * norm[0] + norm[1], atol=1e-5)
    assert not np.delete(out, np.s_[16:48], axis=1).any()


def test_levels_span_each_row_and_a_flat_row_stays_itself():
    values = np.random.default_rng(0).normal(size=(3, 48)).astype(np.float32)
    values[1] *= 1000
    values[2] = 7
    levels, ranges = np.empty(values.shape, np.uint8), np.empty((3, 2), np.float32)
    kernels.quantise(values, values[:0], 0.0, levels, ranges)
    steps, least = ranges.T[..., None]
    assert (np.abs(levels * steps + least - values) <= 0.501 * steps).all()
    assert levels.max(axis=1).tolist() == [255, 255, 0]


def test_weights_below_a_level_keep_their_total():
    count = 256
    sums = np.zeros((1, count, count), np.int32)
    sums[..., 0] = 10  # the other 255 weigh a quarter of a level each
    ranges = np.tile(np.float32([1, 0]), (1, count, 1))
    steps, levels = np.ones((1, 2, count), np.float32), np.empty(sums.shape, np.uint8)
    kernels.softmax(sums, ranges, steps, steps, _dither(count), levels)
    assert levels[0, 0, 1:].sum() * ranges[0, 0, 0] == pytest.approx(255 / 1279, rel=0.04)
