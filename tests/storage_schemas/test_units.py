import time

import numpy as np
import pytest

from findling.storage_schemas.errors import DamagedError
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas.encodings import (
    l2_normalise,
    pack_masks,
    quantise,
    unpack_masks,
)
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit, write_unit

PLAIN = ArraySpec("plain", "float32", ("row", "column"), "Numbers.")
ROWS = ArraySpec("rows", "int8", ("row", "column"), "Read by row.", by_row=True)
NAMES = ArraySpec("names", "str", ("row",), "Text.")
NOTHING = ArraySpec("nothing", "int32", ("none", "column"), "No rows.")
ARRAYS = {
    PLAIN: np.zeros((3, 2)),
    ROWS: np.array([[0, 0], [1, -2], [3, 4]]),
    NAMES: np.array(["", "=1+1", "església"]),
    NOTHING: np.zeros((0, 2)),
}


def write(url, arrays=ARRAYS):
    files = Files(str(url))
    return Unit(
        files, write_unit(files, "stage/settings/r-0-0", TaskOutput(arrays), time.perf_counter())
    )


@pytest.mark.parametrize("place", ["tmp_path", "bucket"])
def test_arrays_come_back_whole_and_by_row(place, request):
    unit = write(request.getfixturevalue(place))
    for spec, values in ARRAYS.items():
        assert unit.read(spec).tolist() == values.tolist()
    assert unit.read(ROWS, [2, 0]).tolist() == [[3, 4], [0, 0]]
    assert unit.damage() is None


def test_ragged_arrays_share_one_read_of_their_counts(tmp_path, monkeypatch):
    counts = ArraySpec("counts", "int32", ("image",), "Rows per image.")
    a, b = (ArraySpec(name, "int32", ("row",), "Ragged.", counts) for name in "ab")
    unit = write(tmp_path, {counts: np.array([1, 2]), a: np.arange(3), b: -np.arange(3)})
    table = Table(unit.files, RoundRecord(span=2, units=[unit.metadata] * 2))
    reads, real_read = [], Unit.read
    monkeypatch.setattr(Unit, "read", lambda *args: reads.append(args[1]) or real_read(*args))
    images = table.each_image((a, b), range(1, 3))
    assert [(image[a].tolist(), image[b].tolist()) for image in images] == [
        ([1, 2], [-1, -2]),
        ([0], [0]),
    ]
    assert reads.count(counts) == len(table)


def test_a_unit_is_named_after_its_content(tmp_path):
    first = write(tmp_path).metadata.path
    assert write(tmp_path).metadata.path == first
    assert write(tmp_path, ARRAYS | {PLAIN: np.ones((3, 2))}).metadata.path != first


@pytest.mark.parametrize("spec", [PLAIN, ROWS, NAMES], ids=lambda spec: spec.name)
def test_any_flipped_cut_or_lost_chunk_is_an_error(tmp_path, spec):
    unit = write(tmp_path)
    (chunk,) = [
        p for p in (tmp_path / unit.metadata.path / spec.name / "c").rglob("*") if p.is_file()
    ]
    sound = chunk.read_bytes()
    flipped = [sound[:i] + bytes([sound[i] ^ 4]) + sound[i + 1 :] for i in range(len(sound))]
    for damaged in [*flipped, sound[:-1], b"", None]:
        chunk.unlink() if damaged is None else chunk.write_bytes(damaged)
        with pytest.raises(DamagedError, match=spec.name):
            unit.read(spec)
        with pytest.raises(DamagedError, match=spec.name):
            unit.read(spec, [0, 1, 2])
    assert "is missing" in unit.damage().cause


@pytest.mark.parametrize(
    ("spec", "values"), [(PLAIN, [[np.nan]]), (ROWS, [[300]]), (ROWS, [[0.5]]), (PLAIN, [1.0])]
)
def test_values_that_do_not_fit_their_declaration_are_refused(tmp_path, spec, values):
    with pytest.raises(ValueError, match=spec.name):
        write(tmp_path, {spec: np.array(values)})


def test_tokens_and_masks_survive_their_encodings():
    random = np.random.default_rng(0)
    tokens = l2_normalise(random.standard_normal((50, 384)))
    assert (l2_normalise(quantise(tokens, 2)) * tokens).sum(axis=1).min() > 0.98
    masks = [random.random((3, 5)) < 0.5, None, np.ones((1, 1), bool)]
    shapes, bits = pack_masks(masks)
    np.testing.assert_equal(unpack_masks(shapes, bits), masks)
