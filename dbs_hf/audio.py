"""Audio loading for Whisper: mono, 16 kHz, in segments of at most 30 seconds."""

import io
import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from os import PathLike
from typing import IO, Any, NamedTuple

import numpy as np
lazy import av

from dbs_hf.errors import DataError

SAMPLING_RATE = 16_000
_MAX_SEGMENT_SAMPLES = 30 * SAMPLING_RATE
_ENERGY_WINDOW = SAMPLING_RATE // 5  # a segment ends in the middle of the lowest-energy window of this size ...
_SPLIT_RANGE = 5 * SAMPLING_RATE  # ... among its last samples
_MP3_NON_AUDIO_PREFIXES = (b"\0", b"ID3", b"TAG", b"APETAGEX")

logger = logging.getLogger(__name__)


class AudioSegment(NamedTuple):
    samples: np.ndarray  # float32 [time]
    offset: int  # index of the first sample in the whole recording

    @property
    def timestamps(self) -> dict[str, float]:
        """In seconds."""
        start, end = self.offset, self.offset + len(self.samples)
        return {"start": round(start / SAMPLING_RATE, 3), "end": round(end / SAMPLING_RATE, 3)}


def read_audio_segments(source: Any) -> Iterator[AudioSegment]:
    """Split audio into contiguous segments. A file is decoded incrementally.

    `source` is a file that FFmpeg reads, mono samples at 16 kHz, or a cell of a `datasets` audio column.
    """
    chunks: list[np.ndarray] = []
    offset = sample_count = 0
    for chunk in _read_chunks(source):
        chunks.append(chunk)
        sample_count += len(chunk)
        while sample_count > _MAX_SEGMENT_SAMPLES:
            samples = np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
            split = _find_split_index(samples[:_MAX_SEGMENT_SAMPLES])
            yield AudioSegment(samples[:split], offset)
            chunks, offset, sample_count = [samples[split:]], offset + split, sample_count - split
    if not sample_count:
        raise DataError(f"{source if isinstance(source, str | PathLike) else 'the array'} contains no audio")
    yield AudioSegment(np.concatenate(chunks), offset)


def _find_split_index(samples: np.ndarray) -> int:
    cumulative_energy = np.square(samples[-_SPLIT_RANGE:], dtype=np.float64).cumsum()
    window_energy = cumulative_energy[_ENERGY_WINDOW:] - cumulative_energy[:-_ENERGY_WINDOW]
    return len(samples) - _SPLIT_RANGE + int(window_energy.argmin()) + _ENERGY_WINDOW // 2


def _read_chunks(source: Any) -> Iterator[np.ndarray]:
    if isinstance(source, str | PathLike):
        with open(source, "rb") as file:  # FFmpeg would also interpret a path as a URL
            yield from _decode_file(file, source)
    elif isinstance(source, np.ndarray | list):
        yield _require_mono(source)
    elif isinstance(source, Mapping) and "array" not in source:
        data = source.get("bytes")
        yield from _decode_file(io.BytesIO(data), "given as bytes") if data else _read_chunks(source["path"])
    elif source["sampling_rate"] == SAMPLING_RATE:
        yield _require_mono(source["array"])
    elif len(samples := _require_mono(source["array"])):
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = source["sampling_rate"]
        yield from _resample_frames([frame])


def _require_mono(values: Any) -> np.ndarray:
    samples = np.asarray(values)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise DataError(f"audio must be one channel of floats from -1 to 1, got {samples.dtype} {samples.shape}")
    return np.ascontiguousarray(samples, dtype=np.float32)


def _decode_file(file: IO[bytes], name: object) -> Iterator[np.ndarray]:
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
        with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise DataError(f"{name} contains no audio")
            yield from _resample_frames(_decode_packets(container, name))
    except (av.FFmpegError, OSError) as error:
        raise DataError(f"cannot read the audio {name}: {error.strerror}") from error


def _decode_packets(container: Any, name: object) -> Iterator[Any]:
    """An MP3 has no container structure, so padding and the tags of concatenated files arrive as invalid packets."""
    is_mp3, corrupt_count = container.format.name == "mp3", 0
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if not is_mp3:
                raise
            corrupt_count += not bytes(packet).startswith(_MP3_NON_AUDIO_PREFIXES)
    if corrupt_count:
        logger.warning("%s: skipped %d MP3 packets that do not decode", name, corrupt_count)


def _resample_frames(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """A resampler accepts one input format, and concatenated files can change it in the middle of a stream."""
    for _, run in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler(format="fltp", rate=SAMPLING_RATE)
        for frame in chain(run, [None]):  # None flushes the resampler
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray().mean(axis=0)  # [channels, time] → [time]
