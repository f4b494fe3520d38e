"""MP3 files as they occur in practice: padded, concatenated or damaged."""

import io

import av
import numpy as np
import pytest

from dbs_hf.audio import SAMPLING_RATE, read_audio_segments
from dbs_hf.errors import DataError

ID3V1_TAG = b"TAG".ljust(128, b"\0")


def encode_tone(frequency, rate=44100, layout="mono"):
    """Return an MP3 of two seconds."""
    samples = 0.5 * np.sin(2 * np.pi * frequency * np.arange(2 * rate, dtype=np.float32) / rate)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp3") as container:
        stream = container.add_stream("libmp3lame", rate=rate, layout=layout, bit_rate=64000)
        for chunk in np.array_split(samples, 100):
            frame = av.AudioFrame.from_ndarray(chunk[None], format="flt", layout="mono")
            frame.sample_rate = rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def decode_samples(data):
    return np.concatenate([segment.samples for segment in read_audio_segments({"bytes": data})])


def find_peak_frequency(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * SAMPLING_RATE / len(samples)


@pytest.mark.parametrize("trailer", [bytes(10), bytes(5000), ID3V1_TAG + bytes(5000)], ids=len)
def test_trailing_padding_is_ignored(trailer, caplog):
    expected, actual = decode_samples(encode_tone(440)), decode_samples(encode_tone(440) + trailer)
    assert len(actual) / SAMPLING_RATE == pytest.approx(2, abs=0.06)
    np.testing.assert_allclose(actual[:30000], expected[:30000], atol=1e-4)
    assert not caplog.records


@pytest.mark.parametrize("separator", [b"", ID3V1_TAG], ids=len)
@pytest.mark.parametrize(("rate", "layout"), [(44100, "mono"), (44100, "stereo"), (22050, "mono"), (8000, "stereo")])
def test_concatenated_files_keep_their_duration_and_pitch(separator, rate, layout):
    samples = decode_samples(encode_tone(440) + separator + encode_tone(1000, rate, layout))
    assert len(samples) / SAMPLING_RATE == pytest.approx(4, abs=0.3)  # the second file's encoder delay remains
    peaks = [find_peak_frequency(samples[start:][:SAMPLING_RATE]) for start in (8000, 40000)]
    assert peaks == pytest.approx([440, 1000], abs=1)


def test_corrupt_packet_is_reported(caplog):
    data = encode_tone(440)
    samples = decode_samples(data[:8000] + b"\x55" * 1000 + data[9000:])
    assert len(samples) / SAMPLING_RATE == pytest.approx(2, abs=0.3)
    assert "packets that do not decode" in caplog.text


def test_file_without_audio_is_rejected():
    with pytest.raises(DataError, match="cannot read the audio"):
        decode_samples(encode_tone(440)[:40] + bytes(5000))
