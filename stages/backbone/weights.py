"""Finds a model's files, on Hugging Face or in a folder."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from findling.storage_schemas.errors import FindlingError, UsageError

DEFAULT_MODEL = "facebook/dinov2-with-registers-small"
CONFIG_FILE = "config.json"
TENSORS_FILE = "model.safetensors"
FOLDER_VARIABLE = "FINDLING_WEIGHTS"


@dataclass(frozen=True)
class Weights:
    config_path: Path
    tensors_path: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.config_path.read_bytes()))
        except (ValueError, TypeError):
            raise UsageError(f"{self.config_path} is not a model's configuration.") from None

    @cached_property
    def checksum(self) -> str:
        """Of both files, wherever they came from."""
        with open(self.tensors_path, "rb") as tensors:
            running = hashlib.file_digest(tensors, "sha256")
        running.update(self.config_path.read_bytes())
        return running.hexdigest()[:16]


def is_folder(model: str) -> bool:
    return model.startswith(("/", "~", ".")) or os.path.isdir(model)


def anchored(model: str) -> str:
    """A folder is recorded in full, since workers and later runs start elsewhere."""
    return os.path.abspath(os.path.expanduser(model)) if is_folder(model) else model


def find_weights(model: str, setting: str = "features.model") -> Weights:
    """Return the files of a folder or a Hugging Face name, downloading them the first time."""
    stand_in = os.environ.get(FOLDER_VARIABLE) if model == DEFAULT_MODEL else None
    folder = model if is_folder(model) else stand_in
    if not folder:
        return Weights(*(_download(model, name, setting) for name in (CONFIG_FILE, TENSORS_FILE)))
    paths = [Path(folder).expanduser() / name for name in (CONFIG_FILE, TENSORS_FILE)]
    for path in paths:
        try:
            path.open("rb").close()
        except OSError as error:
            cause = f"Cannot read {path}: {error.strerror}."
            raise UsageError(cause, _remedy(model, setting)) from None
    return Weights(*paths)


def same_weights(model: str, checksum: str, setting: str = "features.model") -> Weights:
    """Return a worker's copy of the files, refusing any but those that the run began with."""
    weights = find_weights(model, setting)
    if weights.checksum != checksum:
        raise FindlingError(
            f"The weights in {weights.tensors_path.parent} are not those of this run.",
            "Give every machine the same files.",
        )
    return weights


def _download(model: str, name: str, setting: str) -> Path:
    import huggingface_hub

    try:
        # The cached copy first: a run needs no network, and a new upload changes no store.
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name)
        )
    except Exception as error:  # the hub's client passes on its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UsageError(
            f"Cannot get {name} of {model} from Hugging Face: {reason}.", _remedy(model, setting)
        ) from None


def _remedy(model: str, setting: str) -> str:
    page = "the model's page on huggingface.co" if is_folder(model) else f"huggingface.co/{model}"
    return (
        f"Put {CONFIG_FILE} and {TENSORS_FILE} from {page} in a folder, and give it as "
        f"--set {setting}=FOLDER."
    )
