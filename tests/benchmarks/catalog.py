"""Catalogues millions of keys, and prints the process's peak memory as JSON.

`list` is a key list of files on disk, whose folders are links to one real folder. `bucket` is an
S3 prefix whose pages are made up in this process, so its time leaves out the server and the XML.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import s3fs

import findling
from support import samples
from support.measure import machine, print_result

PAGE = 1000


def key(number):
    return f"survey/camera-{number // PAGE:05d}/IMG_20240101_{number % PAGE:06d}_0123abcd.jpg"


def key_list(folder, keys):
    real = folder / key(0).rpartition("/")[0]
    real.mkdir(parents=True, exist_ok=True)
    with open(folder / "keys.txt", "w") as out:
        for number in range(keys):
            out.write(f"{key(number)}\n")
            if number < PAGE:
                (folder / key(number)).touch()
            elif number % PAGE == 0 and not (folder / key(number)).exists():
                (folder / key(number)).parent.symlink_to(real)
    return folder / "keys.txt"


def bucket(_folder, keys):
    def page(_filesystem, _operation, ContinuationToken="0", **_request):
        numbers = range(keys)[int(ContinuationToken) :][:PAGE]
        return {
            "Contents": [{"Key": key(n), "Size": n, "ETag": f'"{n:032x}"'} for n in numbers],
            "IsTruncated": numbers.stop < keys,
            "NextContinuationToken": str(numbers.stop),
        }

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    s3fs.S3FileSystem.call_s3 = page
    return "s3://made-up"


def main():
    sources = {"list": key_list, "bucket": bucket}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=2_000_000)
    parser.add_argument("--source", choices=sources, default="list")
    parser.add_argument("--grow", action="store_true", help="then again, with one more key")
    options = parser.parse_args()
    runs = []
    with tempfile.TemporaryDirectory(prefix="findling-") as name:
        folder = Path(name)
        settings = samples.tiny_settings(samples.write_tiny_model(folder / "model"))
        for keys in range(options.keys, options.keys + 1 + options.grow):
            source, started = sources[options.source](folder, keys), time.process_time()
            outcome = findling.discover(
                source, folder / "store", settings=settings, until="catalog"
            )
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            runs.append(
                {
                    "catalogued": outcome.images.ok,
                    "cpu_seconds": round(time.process_time() - started, 1),
                    "peak_memory_gb": round(peak / 1e9, 2),
                }
            )
    print_result(source=options.source, runs=runs, machine=machine())


if __name__ == "__main__":
    main()
