"""Video, through PyAV. A frame is decoded from the keyframe before it, or the last frame read."""

import contextlib
import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import dropwhile
from typing import Any

import numpy as np

from findling.stages.decoding.images import MissingDecoderError, TooLargeError, UndecodableError
from findling.stages.sources.containers import Container, Content, Named, SourceSettings
from findling.stages.sources.rows import Part
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas.common import Status

# FFmpeg goes by content, and some of its formats, such as playlists, open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,flv", "protocol_whitelist": ""}
_NO_DECODER = "video needs a decoder: pip install 'findling[video]'"
_FRAMES_PER_PART = 10
"""A video may have this many times `max_parts` frames, taken or not."""


class Video(Container):
    """A part's address is its time in seconds, its timestamp, and its keyframe's two."""

    _position = math.inf
    """The timestamp of the frame that was read last."""

    @cached_property
    def _stream(self) -> Any:
        try:
            import av
        except ImportError as error:
            raise MissingDecoderError(_NO_DECODER) from error
        video = av.open(self.file, "r", container_options=_OPTIONS, metadata_errors="ignore")
        if (stream := video.streams.best("video")) is None:
            raise UndecodableError("holds no video, only sound or data")
        stream.codec_context.thread_count = 1
        return stream

    def close(self) -> None:
        if "_stream" in vars(self):
            self._stream.container.close()
        self._frames: Iterator[tuple[int, Any, int]] = iter(())  # which refer back to this

    def _packets(self) -> Iterator[Any]:
        for packet in self._stream.container.demux(self._stream):
            packet.pts = packet.dts if packet.pts is None else packet.pts
            yield packet

    def parts(self, settings: SourceSettings) -> Iterator[Named]:
        stream, stamps, keyframes, offset = self._stream, [], [], 0
        if (pixels := stream.width * stream.height) > settings.max_pixels:
            raise TooLargeError(f"{stream.width} × {stream.height} pixels (catalog.max_pixels)")
        for packet in (packet for packet in self._packets() if packet.pts is not None):
            if packet.is_keyframe:
                start = packet.pts if packet.dts is None else packet.dts
                keyframes.append((packet.pts, start, offset := packet.pos or offset))
            if keyframes and packet.pts >= keyframes[0][0] and not packet.is_discard:
                stamps.append(packet.pts)
                settings.check_parts(len(stamps) // _FRAMES_PER_PART)
        stamps, due = sorted(stamps), 0
        for number, stamp in enumerate(stamps):
            seconds = float((stamp - stamps[0]) * stream.time_base)
            # Matroska rounds its times to milliseconds.
            if (step := math.floor((seconds + 1e-3) * settings.frame_rate)) >= due:
                *key, offset = keyframes[bisect_right(keyframes, (stamp, math.inf)) - 1]
                yield str(number), Part(3 * pixels, offset, [round(seconds, 6), stamp, *key])
                due = step + 1
        if not stamps or (stream.duration or 0) * stream.time_base > 1.1 * seconds + 2:
            yield str(len(stamps)), (Status.FAILED, "damaged or cut short from here on")

    def read(self, part: Part) -> Content:
        _, stamp, key_stamp, key_start = part.address
        if not key_stamp <= self._position < stamp:
            self._frames = self._decoded(key_stamp, key_start)
        self._position = math.inf  # after any failure, seek again
        for position, frame, content_hash in self._frames:
            if position == stamp:
                self._position = position
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                header = f"P6 {pixels.shape[1]} {pixels.shape[0]} 255\n".encode()
                return Content(header + pixels.tobytes(), content_hash ^ frame.rotation % 360)
            if position > stamp:
                break
        raise UndecodableError("damaged frame")

    def _decoded(self, key_stamp: int, key_start: int) -> Iterator[tuple[int, Any, int]]:
        """Yield the frames from a keyframe on, with a timestamp and a hash of their packets.

        Unlike the pixels, those are the same with every build of FFmpeg and on every processor.
        """
        stream, hashes, chain = self._stream, {}, 0
        # AVI stamps these in the order of decoding, which is not the order of showing.
        is_shuffled = stream.container.format.name == "avi" and stream.name in ("h264", "hevc")
        # Where an MPEG program stream is entered, its first timestamps are guesses.
        margin = round(1 / stream.time_base) if stream.container.format.name == "mpeg" else 0
        stream.container.seek(key_start - margin, stream=stream)
        for packet in dropwhile(lambda packet: packet.pts != key_stamp, self._packets()):
            chain = hash64((0 if packet.is_keyframe else chain).to_bytes(8) + bytes(packet))
            hashes[packet.pts] = chain
            with contextlib.suppress(ValueError, KeyError):  # a damaged packet spoils only its own
                for frame in packet.decode():
                    stamp = next(iter(hashes)) if is_shuffled else frame.pts
                    yield stamp, frame, hashes.pop(stamp)
