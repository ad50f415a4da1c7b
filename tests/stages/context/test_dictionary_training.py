import time

import numpy as np

from findling.pipeline.runner.partitions import IterationPlan
from findling.stages.context import stuff
from findling.stages.context.dictionary_training import DictionaryTraining
from findling.stages.kernels.context.hog import CHANNELS
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas.context import DIAMONDS
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, write_unit


def random_samples(files):
    side, rng = 2 * stuff.RADIUS + 1, np.random.default_rng(0)
    windows = rng.integers(0, 256, (5, 40, side, side, CHANNELS), np.uint8)
    outputs = [TaskOutput({DIAMONDS: stuff.diamonds(block)}) for block in windows]
    units = [write_unit(files, "samples", output, time.perf_counter()) for output in outputs]
    return Table(files, RoundRecord(span=0, units=units))


def test_no_bit_depends_on_the_partitions_or_the_checkpoints(tmp_path):
    files = Files(str(tmp_path))
    training = DictionaryTraining(random_samples(files), range(2), 6, max_iterations=8, seed=0)
    plan = IterationPlan(training, files, lambda *_: "model", 0.5)

    def train(count, memory, batches):
        partitions = [plan.partition(number, count, memory) for number in range(count)]
        units = []
        for steps in batches:
            parts = [partition.begin(units) for partition in partitions]
            for _ in range(steps):
                parts = [partition.step(*parts) for partition in partitions]
            units = [unit for partition in partitions for unit in partition.end(*parts)]
        return [(unit.digest, unit.stats) for unit in units]

    plain = train(1, 1e9, [8])
    assert [stats["finished"] for _, stats in plain] == [1]
    assert train(3, 0, [1, 10]) == train(5, 1e9, [8]) == plain
