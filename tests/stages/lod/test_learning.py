import json

import numpy as np
import pytest

import findling
from findling.stages.lod.head.network import read_head
from support import samples

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def torch():
    return pytest.importorskip("torch", reason="needs the `gpu` extra")


def test_the_head_computes_what_was_trained(torch):
    from findling.stages.lod.training.network import Network
    from findling.stages.lod.training.training import FeatureScaler, as_head

    random, network = np.random.default_rng(0), Network(16)
    standard = FeatureScaler(*random.uniform(0.5, 2, (2, 16)).astype(np.float32))
    layers = random.normal(size=(6, 9, 16)).astype(np.float32)
    ours = as_head(network, standard, "any").predict(layers)
    with torch.no_grad():
        theirs = network(torch.from_numpy((layers - standard.mean) / standard.spread)[None])
    theirs = theirs._replace(confidence=theirs.confidence.sigmoid())
    for name, values in theirs._asdict().items():
        np.testing.assert_allclose(getattr(ours, name).ravel(), values.ravel(), atol=1e-3)


def test_a_learnt_head_is_used_and_is_tied_to_its_weights(pictures, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("findling.stages.lod.training.rounds.ROUNDS", ((0.5, 40), (1, 20)))
    monkeypatch.setattr("findling.stages.lod.training.rounds.SURE", 0.02)  # so few scenes
    prior, head, store = tmp_path / "prior.json", tmp_path / "head.safetensors", tmp_path / "store"
    findling.learn_prior(pictures, prior, settings=tiny, workers=0)
    source = samples.write_pictures(tmp_path / "few", range(10))
    settings = tiny | {"foreground.prior": prior}
    findling.learn_head(source, head, scenes=24, settings=settings)
    assert read_head(str(head)).backbone == json.loads(prior.read_text())["backbone"]

    findling.discover(source, store, settings=settings | {"features.head": head}, workers=0)
    (array,) = findling.inspect(store, "features/candidate_confidence")[0].rounds[0].arrays
    assert array.shape[0] >= 3
    other = samples.tiny_settings(samples.write_tiny_model(tmp_path / "other", seed=1))
    with pytest.raises(findling.UsageError, match="learnt with other weights"):
        findling.discover(source, store, settings=other | {"features.head": head}, workers=0)
