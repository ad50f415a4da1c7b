"""The backbone as its publisher runs it: float32 PyTorch."""

import functools
import time

import numpy as np
from PIL import Image

from findling.stages.backbone.runtime import grid_for
from findling.stages.lod.features import Features

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@functools.cache
def reference_backbone(model):
    import torch
    import transformers

    torch.set_num_threads(1)
    network = transformers.AutoModel.from_pretrained(model).eval()

    def tokens(image, rows, columns):
        resized = image.resize((columns * 14, rows * 14), Image.Resampling.BICUBIC)
        pixels = (np.asarray(resized, np.float32) / 255 - MEAN) / SPREAD
        with torch.inference_mode():
            hidden = network(torch.from_numpy(pixels).permute(2, 0, 1)[None]).last_hidden_state[0]
        hidden = torch.nn.functional.normalize(hidden, dim=1).numpy()
        return hidden[0], hidden[-rows * columns :]

    return tokens


def baseline_pass(path):
    """Decode an image, and run the default network on it once, whole and at the default size."""
    image = Image.open(path).convert("RGB")
    reference_backbone(Features().model)(image, *grid_for(*image.size, Features().cells))


def baseline_cpu_seconds(paths, count=8):
    baseline_pass(paths[0])
    started = time.thread_time()
    for number in range(count):
        baseline_pass(paths[number * len(paths) // count])
    return (time.thread_time() - started) / count
