"""`report` on a made-up store, against reading all its objects once; and the page's weight."""

import argparse
import tempfile
import time
from pathlib import Path

import findling
from support.browser import chromium, visiting
from support.made_store import crowd, write_store
from support.measure import machine, measured_findling, print_result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--each", type=int, default=5, help="objects in each image")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), crowd(options.images, options.each, categories=300)
        store = write_store(folder, files, channels=384)
        started = time.process_time()
        objects = sum(len(image.objects) for image in findling.open(store).images())
        reading = time.process_time() - started
        report = measured_findling("report", store, folder / "report")
        with chromium() as browser, visiting(browser, folder / "report/index.html") as visit:
            first_page = visit.bytes_loaded()
        written = [path.stat().st_size for path in (folder / "report").rglob("*")]
        print_result(
            machine=machine(),
            objects=objects,
            report=report,
            reading_core_seconds=round(reading, 1),
            first_page_mb=round(first_page / 1e6, 2),
            files=len(written),
            folder_mb=round(sum(written) / 1e6),
        )


if __name__ == "__main__":
    main()
