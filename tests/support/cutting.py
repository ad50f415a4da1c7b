"""Simulates a run that is killed after a given number of writes."""

import itertools

from findling.storage_schemas.io.files import Files


class Killed(BaseException):
    pass


def dying_write(allowance, cut_in):
    """Return a stand-in for `Files.write`, which adds to `cut_in` the stage that it dies in."""
    real_write, writes = Files.write, itertools.count()

    def write(files, key, data, **options):
        spare = 20 if key.startswith("features/") else 0  # its units have the most files
        if next(writes) >= allowance + spare:
            cut_in.add(key.partition("/")[0])
            raise Killed
        real_write(files, key, data, **options)

    return write
