"""Trains the tiny network's instance head on made-up ellipses, in about a minute.

Run `python -m support.tiny_head` in tests/ after a change to the head's
design or to the tiny network.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from findling.stages.backbone.runtime import load_backbone
from findling.stages.backbone.weights import find_weights
from findling.stages.lod.training.examples import PATCH, Example, FeatureScaler, Targets
from findling.stages.lod.training.training import TrainingSettings, train
from support import samples
from support.random_head import untrained_head

WIDTH, SCENES, EPOCHS = 32, 3000, 5
GRIDS = [(8, 12), (9, 11), (10, 10), (11, 9), (12, 8)]
COLOURS = [*samples.COLOURS, samples.DECOY]


def scene(random, rows, columns):
    """Return up to three ellipses, which often touch, and the map of their labels."""
    size = np.array([columns, rows]) * PATCH
    image = samples.ground(random, *size.tolist())
    labels = Image.new("L", image.size)
    colour = None
    for label in range(1, 1 + random.choice(4, p=[0.05, 0.35, 0.4, 0.2])):
        sides = (random.uniform(0.25, 0.5) + random.uniform(-0.06, 0.06, 2)) * size
        for _ in range(20):
            corner = random.uniform(0, size - sides)
            box, mask = (*corner, *(corner + sides)), Image.new("1", image.size)
            ImageDraw.Draw(mask).ellipse(box, 1)
            if (np.asarray(labels)[np.asarray(mask)] > 0).mean() < 0.1:
                if colour is None or random.random() < 0.5:
                    colour = COLOURS[random.integers(len(COLOURS))]
                image.paste(colour, mask=mask)
                labels.paste(label, mask=mask)
                break
    return image, np.asarray(labels)


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = str(samples.write_tiny_network(Path(folder)))
        backbone = load_backbone(model, find_weights(model).checksum, "int8")
    random, seen = np.random.default_rng(0), []
    for index in range(SCENES):
        grid = GRIDS[index % len(GRIDS)]
        image, labels = scene(random, *grid)
        seen.append((backbone.forward(image, *grid).layers, labels))
    scaler = FeatureScaler.fit(layers for layers, _ in seen[:200])
    examples = [Example(scaler.pack(layers), Targets.of(labels)) for layers, labels in seen]
    # A narrower head is a small file. Every label here is right, so background counts in full.
    settings = TrainingSettings(EPOCHS, learning_rate=0.01, background_weight=1)
    head = train(untrained_head("", scaler, 0, WIDTH), examples, scaler, settings, 0)
    samples.TINY_HEAD.write_bytes(head.to_bytes())


if __name__ == "__main__":
    main()
