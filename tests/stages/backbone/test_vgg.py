import numpy as np
import pytest
from safetensors.numpy import load_file

from findling.stages.backbone.vgg import VGG_MODEL, load_vgg
from findling.stages.backbone.weights import find_weights
from findling.storage_schemas.schemas.encodings import l2_normalise
from support import samples


def loaded(model, precision):
    return load_vgg(model, find_weights(model).checksum, precision)


def plain_layers(tensors, image):
    x = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    layers, index = [], 0
    for convolutions in (2, 2, 3, 3, 3):
        for _ in range(convolutions):
            padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
            windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))
            weight, bias = (tensors[f"features.{index}.{part}"] for part in ("weight", "bias"))
            x = np.maximum(np.tensordot(windows, weight, ((2, 3, 4), (1, 2, 3))) + bias, 0)
            index += 2
        layers.append(x)
        rows, columns = x.shape[0] // 2, x.shape[1] // 2
        x = x[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2, -1).max(axis=(1, 3))
        index += 1
    return layers[3], layers[4], x


def test_the_graphs_follow_plain_convolutions(tmp_path):
    model = str(samples.write_tiny_vgg(tmp_path))
    tensors, image = (
        load_file(tmp_path / "model.safetensors"),
        samples.picture(0)[0].resize((75, 50)),
    )
    for ours, plain in zip(
        loaded(model, "float32").layers(image), plain_layers(tensors, image), strict=False
    ):
        np.testing.assert_allclose(ours, plain, atol=1e-4)
    pooled = np.random.default_rng(0).random((2, 7, 7, 16), np.float32)
    plain = np.einsum("ryxc,ocyx->ro", pooled, tensors["pre_logits.fc1.weight"])
    expected = np.maximum(plain + tensors["pre_logits.fc1.bias"], 0)
    np.testing.assert_allclose(loaded(model, "float32").fc6(pooled), expected, atol=1e-3)


@pytest.mark.slow
def test_int8_follows_plain_convolutions_with_the_real_weights():
    from PIL import Image
    from skimage import data

    image = Image.fromarray(data.rocket()).resize((96, 64))
    tensors = load_file(find_weights(VGG_MODEL).tensors_path)
    for ours, plain in zip(
        loaded(VGG_MODEL, "int8").layers(image), plain_layers(tensors, image), strict=False
    ):
        assert l2_normalise(ours.ravel()) @ l2_normalise(plain.ravel()) > 0.98
