"""Finds a model's files, on Hugging Face or in a folder, and identifies what they hold."""

import contextlib
import hashlib
import json
import logging
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import safetensors
from pydantic import AfterValidator, Field

from findling.storage_schemas.errors import FindlingError, UsageError

DEFAULT_MODEL = "facebook/dinov2-with-registers-small"
CONFIG_FILE = "config.json"
TENSORS_FILE = "model.safetensors"
MAX_CONFIG_BYTES = 1_000_000
SIZE_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size")
USED_FIELDS = ("model_type", "layer_norm_eps", *SIZE_FIELDS)
"""The configuration fields that a network's output depends on."""

log = logging.getLogger("findling")


class Published(NamedTuple):
    revision: str
    digest: str
    checksum: str
    """The id of these weights in stores and saved models: a hash of that revision's files."""


PUBLISHED = {
    DEFAULT_MODEL: Published(
        "0d9846e56b43a21fa46d7f3f5070f0506a5795a9", "bfe9c0b49116a698", "243504b3d4a8a54f"
    ),
    "facebook/dinov2-small": Published(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", "4706824e9188332c", "d276a19e202ed4ad"
    ),
    "facebook/dinov2-with-registers-base": Published(
        "a1d738ccfa7ae170945f210395d99dde8adb1805", "2c407f889148e832", "b0376ed45f5e14bf"
    ),
    "timm/vgg16.tv_in1k": Published(
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", "a1d71371e9d19346", "db3564b5743a9238"
    ),
}


@dataclass(frozen=True)
class Weights:
    config_path: Path
    tensors_path: Path

    @cached_property
    def config(self) -> dict[str, Any]:
        with self.config_path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES)
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            cause = f"{self.config_path} is damaged, or is not a model's configuration."
            raise UsageError(cause, "Fetch it again.") from None

    @cached_property
    def digest(self) -> str:
        """A hash of the tensors and `USED_FIELDS` that ignores the layout of the files."""
        fields = [self.config.get(name) for name in USED_FIELDS]
        running = hashlib.sha256(json.dumps(fields).encode())
        try:
            safetensors.safe_open(self.tensors_path, "np")  # it checks the header
        except safetensors.SafetensorError as error:
            cause = f"{self.tensors_path} is damaged: {error}."
            raise UsageError(cause, "Fetch it again.") from None
        # Read a megabyte at a time, since one of VGG's tensors is 400 MB.
        with self.tensors_path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            origin = file.tell()
            for name, tensor in sorted(header.items()):
                running.update(json.dumps([name, tensor["dtype"], tensor["shape"]]).encode())
                start, stop = tensor["data_offsets"]
                file.seek(origin + start)
                for offset in range(start, stop, 1 << 20):
                    running.update(file.read(min(stop - offset, 1 << 20)))
        return running.hexdigest()[:16]

    @property
    def checksum(self) -> str:
        """The id of these weights in stores and saved models, wherever the files came from."""
        known = (each.checksum for each in PUBLISHED.values() if each.digest == self.digest)
        return next(known, self.digest)

    @cached_property
    def _files_checksum(self) -> str:
        with self.tensors_path.open("rb") as tensors:
            running = hashlib.file_digest(tensors, "sha256")
        running.update(self.config_path.read_bytes())
        return running.hexdigest()[:16]

    def are_called(self, checksum: str) -> bool:
        """Return whether `checksum` names these weights. Release 0.1.0 hashed the whole files."""
        return checksum == self.checksum or checksum == self._files_checksum


def is_folder(model: str) -> bool:
    return model.startswith(("/", "~", ".")) or os.path.isdir(model)


def _anchored(model: str) -> str:
    """Make a model's folder absolute, since workers and later runs start in other folders."""
    return os.path.abspath(os.path.expanduser(model)) if is_folder(model) else model


Model = Annotated[str, Field(min_length=1), AfterValidator(_anchored)]
"""The type of a setting that names weights."""


def find_weights(model: str, setting: str = "features.model") -> Weights:
    """Return the files of a folder or a Hugging Face name, downloading them the first time."""
    override = os.environ.get("FINDLING_WEIGHTS") if model == DEFAULT_MODEL else None
    folder = model if is_folder(model) else override
    if not folder:
        return _from_hub(model, setting)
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
    if not weights.are_called(checksum):
        raise FindlingError(
            f"The weights in {weights.tensors_path.parent} are not those of this run.",
            "Give every machine the same files.",
        )
    return weights


def _from_hub(model: str, setting: str) -> Weights:
    for force in (False, True):
        paths = [_download(model, name, setting, force) for name in (CONFIG_FILE, TENSORS_FILE)]
        weights = Weights(*paths)
        with contextlib.suppress(UsageError):  # a damaged file has no digest
            digest = weights.digest
            if model not in PUBLISHED or digest == PUBLISHED[model].digest:
                return weights
        if not force:
            log.warning("The downloaded copy of %s is damaged, so it is fetched again.", model)
    raise UsageError(f"The files of {model} arrive damaged.", _remedy(model, setting))


def _download(model: str, name: str, setting: str, force: bool) -> Path:
    import huggingface_hub as hub

    revision = PUBLISHED[model].revision if model in PUBLISHED else None
    try:
        # The cached copy first: a run needs no network, and a new upload changes no store.
        cached = hub.try_to_load_from_cache(model, name, revision=revision)
        if isinstance(cached, str) and not force:
            return Path(cached)
        return Path(hub.hf_hub_download(model, name, revision=revision, force_download=force))
    except Exception as error:  # the hub's client passes on its HTTP library's errors too
        first = (force and error.__cause__) or error  # a forced download wraps its reason
        reason = str(first).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        cause = f"Cannot get {name} of {model} from Hugging Face: {reason}."
        raise UsageError(cause, _remedy(model, setting)) from None


def _remedy(model: str, setting: str) -> str:
    page = "the model's page on huggingface.co" if is_folder(model) else f"huggingface.co/{model}"
    if model in PUBLISHED:
        page += f"/tree/{PUBLISHED[model].revision}"
    return (
        f"Put {CONFIG_FILE} and {TENSORS_FILE} from {page} in a folder, and give it as "
        f"--set {setting}=FOLDER."
    )
