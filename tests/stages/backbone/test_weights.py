import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.backbone import weights
from findling.stages.backbone.weights import DEFAULT_MODEL, find_weights
from findling.stages.lod.head.model import Head, read_head
from findling.storage_schemas.schemas.common import BACKBONE
from support import samples

REVISION = "0d9846e56b43a21fa46d7f3f5070f0506a5795a9"


@pytest.fixture
def model(tmp_path):
    return samples.write_tiny_model(tmp_path / "model")


@pytest.fixture
def few(tmp_path):
    return samples.write_pictures(tmp_path / "few", range(2))


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, indent=1) + "\n")


def checksum(folder):
    return find_weights(str(folder)).checksum


def test_layout_and_unused_fields_change_nothing(model, store, expected):
    edit_config(model, transformers_version="99")
    save_file(load_file(model / "model.safetensors"), model / "model.safetensors", {"a": "note"})
    before = samples.files_below(store / "features")
    findling.resume(store, settings={"features.model": model}, workers=0)
    assert samples.files_below(store / "features") == before
    assert samples.objects_by_key(store) == expected


@pytest.mark.parametrize("field", [{"layer_norm_eps": 0.1}, {"num_attention_heads": 4}])
def test_a_used_field_makes_other_weights(model, field):
    before = checksum(model)
    edit_config(model, **field)
    assert checksum(model) != before


def test_one_changed_value_makes_other_weights(model):
    before, tensors = checksum(model), load_file(model / "model.safetensors")
    tensors["layernorm.bias"][-1] += 1
    save_file(tensors, model / "model.safetensors")
    assert checksum(model) != before


def test_other_weights_need_a_head_of_their_own(tiny, few, tmp_path):
    settings = {key: value for key, value in tiny.items() if key != "features.head"}
    with pytest.raises(findling.UsageError, match="make a head with `findling learn-head`"):
        findling.discover(few, tmp_path / "store", settings=settings, workers=0)
    assert not (tmp_path / "store").exists()


def test_a_head_that_names_both_whole_files_still_fits(model, few, tmp_path):
    files = b"".join((model / name).read_bytes() for name in ("model.safetensors", "config.json"))
    name, head = hashlib.sha256(files).hexdigest()[:16], tmp_path / "head"
    head.write_bytes(Head(name, load_file(samples.TINY_HEAD)).to_bytes())
    settings = samples.tiny_settings(model) | {"features.head": head}
    findling.discover(few, tmp_path / "store", settings=settings, workers=0)
    assert Snapshot.of(tmp_path / "store").table("features", "backbone").read(BACKBONE) == [name]


@pytest.mark.parametrize(
    "field", [{"hidden_act": "relu"}, {"patch_size": None}, {"num_hidden_layers": "1"}]
)
def test_a_design_that_is_not_implemented_is_refused(model, few, tmp_path, field):
    edit_config(model, **field)
    settings = samples.tiny_settings(model)
    with pytest.raises(findling.UsageError, match="not a small, base or large DINOv2"):
        findling.discover(few, tmp_path / "store", settings=settings, workers=0)


@pytest.mark.parametrize(
    "text", ["[" * 5000 + "]" * 5000, '{"a":' * 5000 + "1" + "}" * 5000], ids=len
)
def test_deep_nesting_is_refused(model, text):
    (model / "config.json").write_text(text)
    with pytest.raises(findling.UsageError, match="not a model's configuration"):
        _ = find_weights(str(model)).config


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """The hub's cache on disk, filled from the tiny model. Gives its snapshots and the requests."""
    home = tmp_path / "hub"
    snapshots, asked = home / f"models--{DEFAULT_MODEL.replace('/', '--')}/snapshots", []

    def download(_model, name, revision=None, force_download=False):
        asked.append(revision)
        path = snapshots / str(revision) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(model / name, path) if force_download or not path.exists() else path

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    pinned = weights.PUBLISHED[DEFAULT_MODEL]._replace(digest=find_weights(str(model)).digest)
    monkeypatch.setitem(weights.PUBLISHED, DEFAULT_MODEL, pinned)
    return snapshots, asked


def test_the_pinned_revision_is_fetched_once(hub):
    snapshots, asked = hub
    for _ in range(2):
        assert find_weights(DEFAULT_MODEL).tensors_path.parent == snapshots / REVISION
    assert asked == [REVISION] * 2


@pytest.mark.parametrize("harm", samples.HARMS)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_download_is_fetched_again(hub, model, name, harm):
    path = find_weights(DEFAULT_MODEL).tensors_path.with_name(name)
    path.write_bytes(samples.HARMS[harm](path.read_bytes()))
    find_weights(DEFAULT_MODEL)
    assert path.read_bytes() == (model / name).read_bytes()


def test_a_hub_that_serves_other_weights_is_refused(hub, model):
    samples.write_tiny_model(model, seed=1)
    with pytest.raises(findling.UsageError, match="arrive damaged"):
        find_weights(DEFAULT_MODEL)


@pytest.mark.slow
def test_the_published_weights_keep_their_head_after_a_newline(few, tmp_path):
    published = find_weights(DEFAULT_MODEL).tensors_path.parent
    assert published.name == REVISION
    folder = Path(shutil.copytree(published, tmp_path / "copy"))
    edit_config(folder)
    assert checksum(folder) == read_head("built-in").backbone == "243504b3d4a8a54f"
    findling.discover(few, tmp_path / "store", settings={"features.model": folder}, workers=0)
    for image in findling.open(tmp_path / "store").images():
        np.testing.assert_allclose(
            image.objects[0].box, samples.picture(int(image.key[:4]))[1], atol=4
        )
