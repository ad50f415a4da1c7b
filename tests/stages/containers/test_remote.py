import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tifffile

from findling.stages.sources import fetching
from support.containers import read_all, write_tar, write_video, write_zip

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each file has 20 parts, and is far larger than the least request."""
    folder = tmp_path_factory.mktemp("containers")
    noise = np.random.default_rng(0).integers(0, 256, (20, 96, 128, 3), np.uint8)
    for name, write in {"a.tar": write_tar, "a.zip": write_zip}.items():
        write(folder / name, [(f"{n}.jpg", each.tobytes()) for n, each in enumerate(noise)])
    tifffile.imwrite(folder / "a.tif", noise, photometric="rgb")
    write_video(folder / "a.mp4", noise, rate=1, codec="mjpeg")
    return folder


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.tif", "a.mp4"])
def test_parts_on_s3_are_those_on_disk_in_a_few_requests(
    folder, name, bucket, s3_service, monkeypatch
):
    s3_service.filesystem().put(folder / name, f"{bucket}/{name}")
    expected, requests, real = read_all(folder / name), [], fetching.read_file
    monkeypatch.setattr(fetching, "read_file", lambda *given: requests.append(1) or real(*given))
    assert read_all(f"{bucket}/{name}") == expected
    assert (len(expected), len(requests) <= 8) == (20, True)


def test_a_web_server_that_ignores_ranges_gives_the_same_parts(folder):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            found = read_all(f"http://127.0.0.1:{server.server_port}/a.zip")
        finally:
            server.shutdown()
    assert found == read_all(folder / "a.zip")
