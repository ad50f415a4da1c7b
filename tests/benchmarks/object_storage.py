"""The same run on disk and on MinIO, and what `estimate` predicted for it."""

import argparse
import os
import tempfile
from pathlib import Path

import findling
from support import samples
from support.measure import SHARED_DATA, machine, measured_findling, print_result
from support.s3 import s3_server


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SHARED_DATA / "voc/images")
    source = parser.parse_args().images
    findling.prepare()
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder, "s3")) as server:
        if not server.is_minio:
            raise SystemExit("This needs `minio` on PATH; see .ci/install-servers.")
        os.environ.update(server.environment)
        bucket, local = f"s3://{server.new_bucket()}", Path(folder, "store")
        server.filesystem().put(f"{source}/", f"{bucket}/images/", recursive=True)

        predicted = findling.estimate(source)
        on_disk = measured_findling("discover", source, local)
        on_minio = measured_findling("discover", f"{bucket}/images", f"{bucket}/store")
        idle = measured_findling("resume", f"{bucket}/store")
        core_seconds = sum(stage.core_seconds for stage in findling.status(local).stages)
        size = sum(path.stat().st_size for path in samples.files_below(local))
        print_result(
            machine=machine(),
            on_disk=on_disk,
            on_minio=on_minio,
            minio_over_disk=round(on_minio.seconds / on_disk.seconds, 2),
            identical=samples.objects_by_key(local) == samples.objects_by_key(f"{bucket}/store"),
            finished_resume_seconds=idle.seconds,
            estimate_over_actual={
                "wall_time": round(predicted.wall_seconds / on_disk.seconds, 2),
                "core_time": round(predicted.core_hours * 3600 / core_seconds, 2),
                "size": round(predicted.store_gb * 1e9 / size, 2),
            },
        )


if __name__ == "__main__":
    main()
