"""Writes archives and short videos, and reads a source's parts back."""

import io
import tarfile
import zipfile

import av
import numpy as np

from findling.stages.decoding.images import decode
from findling.stages.sources.containers import Content, SourceSettings
from findling.stages.sources.fetching import fetch
from findling.stages.sources.listing import list_source


def write_tar(path, members):
    """`members` are (name, bytes)."""
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members:
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return path


def numbered_frame(number, width=96, height=64):
    """Return a frame whose top shows its number in 16 bars, above a block at the left."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2] = (255 * (number >> np.arange(width) * 16 // width & 1))[:, None]
    pixels[height // 2 :, : width // 2] = (200, 0, 0)
    return pixels


def frame_number(pixels):
    height, width, _ = pixels.shape
    bars = pixels[height // 4, ((np.arange(16) + 0.5) * width / 16).astype(int), 1] > 128
    return int(bars @ (1 << np.arange(16)))


def write_video(path, frames, rate=10, codec="libx264", rotation=0, keyframes=25, **options):
    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream(codec, rate, {"g": str(keyframes), "threads": "1"})
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            if not number:
                stream.height, stream.width, _ = pixels.shape
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    return path


def in_file_order(listing):
    return sorted(listing.files, key=lambda row: (row.file, row.part and row.part[1:]))


def read_all(source, **settings):
    """Return, by key in the file's order, each image's `Content`, or the reason why it has none."""
    listing = list_source(str(source), settings=SourceSettings(**settings))
    files = in_file_order(listing)
    outcomes = fetch(listing.base, files, 60)
    found = {
        file.key: outcome if isinstance(outcome, Content) else outcome.cause
        for file, outcome in zip(files, outcomes, strict=True)
    }
    return found | {file.key: file.reason for file in listing.unread}


def pixels_of(content):
    return np.asarray(decode(content.data).image)
