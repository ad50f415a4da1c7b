"""Runs the backbone with PyTorch, on a GPU if there is one, batching in a background thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from PIL import Image

from findling.stages.backbone.devices import own_device
from findling.stages.backbone.output import (
    PIXEL_MEAN,
    PIXEL_SPREAD,
    TAPS,
    BackboneOutput,
    pixels_for,
    tapped_layers,
)
from findling.stages.backbone.runtime import Precision
from findling.stages.backbone.sessions import once_per_process
from findling.stages.backbone.weights import Weights, same_weights
from findling.storage_schemas.schemas.spec import Bytes, Floats

GPU_BATCH, CPU_BATCH = 8, 1


@dataclass
class _Batch:
    pixels: list[Bytes] = field(default_factory=list)
    output: Future[Floats] | None = None


class TorchBackbone:
    def __init__(self, weights: Weights, precision: Precision) -> None:
        self._device = torch.device(own_device())
        self._batch = CPU_BATCH if self._device.type == "cpu" else GPU_BATCH
        self._dtype = torch.float32 if precision == "float32" else torch.bfloat16
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        network = transformers.AutoModel.from_pretrained(weights.tensors_path.parent)
        self._network = network.to(self._device, self._dtype).eval()
        self._patch = int(weights.config["patch_size"])
        self._open_batches: dict[tuple[int, int], _Batch] = {}
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))

    def request(self, image: Image.Image, rows: int, columns: int) -> Callable[[], BackboneOutput]:
        """Queue an image, and return a function that waits for its output.

        Images with the same patch grid share a batch, which runs when it is full or waited for.
        """
        grid, pixels = (rows, columns), pixels_for(image, rows, columns, self._patch)
        with self._lock:
            batch = self._open_batches.setdefault(grid, _Batch())
            index_in_batch = len(batch.pixels)
            batch.pixels.append(pixels)
            if len(batch.pixels) == self._batch:
                self._submit(grid)

        def wait() -> BackboneOutput:
            with self._lock:
                output = batch.output or self._submit(grid)
            return BackboneOutput.of(output.result()[index_in_batch], rows, columns)

        return wait

    def tapped(self, images: Sequence[Image.Image], rows: int, columns: int, tap: int) -> Floats:
        waits = [self.request(image, rows, columns) for image in images]
        return np.stack([np.split(wait().layers, TAPS, axis=2)[tap] for wait in waits])

    def _submit(self, grid: tuple[int, int]) -> Future[Floats]:
        batch = self._open_batches.pop(grid)
        batch.output = self._thread.submit(self._run, batch.pixels)
        return batch.output

    @torch.inference_mode()
    def _run(self, images: list[Bytes]) -> Floats:
        # Always a full batch: its size picks the GPU's kernels, and so how they round.
        padded = np.stack(images + images[:1] * (self._batch - len(images)))
        pixels, mean, std = (
            torch.from_numpy(values).to(self._device)
            for values in (padded, PIXEL_MEAN, PIXEL_SPREAD)
        )
        x = self._network.embeddings(((pixels - mean) / std).permute(0, 3, 1, 2).to(self._dtype))
        layers, inputs = self._network.encoder.layer, []
        for layer in layers:
            inputs.append(x)
            x = layer(x)
        tapped = [layers[index].norm1(inputs[index]) for index in tapped_layers(len(layers))]
        output = torch.cat([*tapped, self._network.layernorm(x)], 2)
        return output[: len(images)].cpu().float().numpy()


@once_per_process
def load_torch_backbone(model: str, checksum: str, precision: Precision) -> TorchBackbone:
    """Return this process's one copy of a backbone, whose weights must have this checksum."""
    return TorchBackbone(same_weights(model, checksum), precision)
