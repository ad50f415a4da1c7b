import sys

import numpy as np
import pytest

from findling.stages.ingest.catalog import frame_seconds
from findling.stages.sources.containers import SourceSettings
from findling.stages.sources.fetching import fetch
from findling.stages.sources.listing import list_source
from findling.stages.sources.video import Video
from findling.storage_schemas.errors import UsageError
from support.containers import (
    frame_number,
    in_file_order,
    numbered_frame,
    pixels_of,
    read_all,
    write_video,
)


def write(path, count=60, **options):
    return write_video(path, map(numbered_frame, range(count)), **options)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.MTS", "libx264"),
        ("a.avi", "libx264"),
        ("a.avi", "mjpeg"),
        ("a.mov", "mpeg4"),
        ("a.mpg", "mpeg2video"),
        ("a.webm", "libvpx-vp9"),
    ],
)
def test_each_key_is_that_frame_in_any_order_of_reading(tmp_path, name, codec):
    listing = list_source(
        str(write(tmp_path / name, codec=codec, rate=25, keyframes=12)),
        settings=SourceSettings(frame_rate=5),
    )
    files = in_file_order(listing)
    assert [(file.key, frame_seconds(file)) for file in files] == [
        (f"{name}#{number}", pytest.approx(number / 25)) for number in range(0, 60, 5)
    ]
    forward = list(fetch(listing.base, files, 60))
    assert [frame_number(pixels_of(content)) for content in forward] == list(range(0, 60, 5))
    assert list(fetch(listing.base, files[::-1], 60)) == forward[::-1]
    assert (len({content.hash for content in forward}), list(listing.unread)) == (12, [])


def test_a_high_rate_takes_every_frame_and_each_is_decoded_once(tmp_path, monkeypatch):
    decoded, real = [], Video._decoded
    monkeypatch.setattr(
        Video, "_decoded", lambda *given: (decoded.append(1) or each for each in real(*given))
    )
    found = read_all(write(tmp_path / "a.mkv", rate=30), frame_rate=30)
    assert [frame_number(pixels_of(content)) for content in found.values()] == list(range(60))
    assert len(decoded) == 60
    listing, decoded[:] = list_source(str(tmp_path), settings=SourceSettings(frame_rate=30)), []
    next(fetch(listing.base, in_file_order(listing)[-1:], 60))
    assert len(decoded) <= 25  # from its keyframe, and not from the start


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_frames_are_upright(tmp_path, rotation):
    frame = pixels_of(read_all(write(tmp_path / "a.mp4", 3, rotation=rotation))["a.mp4#0"])
    expected = np.rot90(numbered_frame(0), rotation // 90)
    assert np.abs(frame.astype(int) - expected).mean() < 4


def test_a_clip_that_is_cut_short_gives_its_start_and_says_so(tmp_path):
    whole = write(tmp_path / "a.mp4", 200, movflags="faststart").read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[: len(whole) * 3 // 4])
    *frames, last = read_all(tmp_path).values()
    assert [frame_number(pixels_of(content)) for content in frames[:5]] == [0, 10, 20, 30, 40]
    assert last == "damaged or cut short from here on"


def test_limits_and_a_missing_decoder_are_named(tmp_path, monkeypatch):
    write(tmp_path / "a.mp4")
    for settings in ({"max_parts": 5}, {"max_pixels": 6000}):
        with pytest.raises(UsageError, match=f"catalog.{next(iter(settings))}"):
            read_all(tmp_path, **settings)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UsageError, match=r"pip install 'findling\[video\]'"):
        read_all(tmp_path)


def test_a_playlist_under_a_videos_name_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "private.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(UsageError, match="damaged or unsupported video"):
        read_all(tmp_path / "a.mp4")
