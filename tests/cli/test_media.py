import json
import wave

import numpy as np
import pytest
import torch
from PIL import Image

from dbs_hf.audio import SAMPLING_RATE, read_audio_segments
from dbs_hf.checkpoint import Checkpoint
from dbs_hf.errors import DataError
from dbs_hf.images import read_image


def test_exif_orientation_and_alpha_are_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    Image.new("RGB", (4, 2)).save(tmp_path / "phone.jpg", exif=exif)
    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "phone.jpg").size == (2, 4)
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("little.tif", "<u2", 65535),
        ("big.tif", ">u2", 65535),
        ("deep.pgm", "<u2", 65535),
        ("deep.png", "<u2", 65535),
        ("float.tif", "f4", 1),
        ("float.tif", "f4", 255),
        ("whole.tif", "i4", 255),
        ("whole.tif", "i4", 255_000_000),
    ],
)
def test_high_bit_depth_greyscale_is_rescaled(tmp_path, name, dtype, white):
    Image.fromarray((np.array([[0, 100, 255]]) * white / 255).astype(dtype)).save(tmp_path / name)
    assert np.asarray(read_image(tmp_path / name))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize(("mode", "colour"), [("RGB", (9, 8, 7)), ("L", 9), ("I;16", 900)])
def test_a_transparent_colour_is_white(tmp_path, mode, colour):
    image = Image.new(mode, (2, 1))
    image.putpixel((0, 0), colour)
    image.save(tmp_path / "keyed.png", transparency=colour)
    assert np.asarray(read_image(tmp_path / "keyed.png")).tolist() == [[[255] * 3, [0] * 3]]


def generate_tone(seconds, rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate)


def save_wav(path, samples, rate, channels=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.repeat(channels) * 2**15).astype("<i2").tobytes())
    return path


def test_audio_is_resampled_to_mono_16_khz(tmp_path):
    path = save_wav(tmp_path / "cd.wav", generate_tone(1, 44100), 44100, channels=2)
    for source in (
        path,
        {"bytes": path.read_bytes()},
        {"array": generate_tone(1, 8000), "sampling_rate": 8000},
        generate_tone(1, SAMPLING_RATE),
    ):
        [segment] = read_audio_segments(source)
        assert segment.timestamps == {"start": 0, "end": 1}
        np.testing.assert_allclose(segment.samples[100:-100], generate_tone(1, SAMPLING_RATE)[100:-100], atol=2e-3)


def test_long_audio_is_split_losslessly_at_silences():
    samples = generate_tone(70, SAMPLING_RATE).astype(np.float32)
    for pause in (27, 55):
        samples[pause * SAMPLING_RATE : pause * SAMPLING_RATE + SAMPLING_RATE // 5] = 0
    segments = list(read_audio_segments(samples))
    assert [tuple(segment.timestamps.values()) for segment in segments] == [(0, 27.1), (27.1, 55.1), (55.1, 70)]
    assert np.array_equal(np.concatenate([segment.samples for segment in segments]), samples)


def test_playlist_cannot_open_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_wav(tmp_path / "other.wav", generate_tone(1, SAMPLING_RATE), SAMPLING_RATE)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(DataError, match="cannot read the audio"):
        list(read_audio_segments("list.wav"))


def test_whisper_gives_a_list_per_segment_with_teacher_forced_scores(run_command, tmp_path):
    samples = generate_tone(31, SAMPLING_RATE)
    samples[28 * SAMPLING_RATE : 28 * SAMPLING_RATE + SAMPLING_RATE // 5] = 0
    path = save_wav(tmp_path / "long.wav", samples, SAMPLING_RATE)
    search = ["--num-beams", 3, "--max-new-tokens", 4, "--language", "en"]
    status, out, err = run_command("--audio", path, "--model", "openai/whisper-tiny", *search, "--json")
    assert status == 0, err
    records = list(map(json.loads, out.splitlines()))
    assert [(each["start"], each["end"], len(each["candidates"])) for each in records] == [(0, 28.1, 3), (28.1, 31, 3)]

    checkpoint = Checkpoint.load("openai/whisper-tiny", "cpu")
    batch = checkpoint.encode(None, sounds=[list(read_audio_segments(path))[1].samples])
    [results] = checkpoint.generate(batch, diversity="auto", num_beams=3, max_new_tokens=4, language="en")
    assert [each.text for each in results] == [each["text"] for each in records[1]["candidates"]]
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokens = list(results[0].tokens)
    row = torch.tensor([checkpoint.tokenizer.convert_tokens_to_ids(prompt) + tokens])
    with torch.no_grad():
        log_probs = checkpoint.model(batch["input_features"], decoder_input_ids=row).logits[0, 3:-1].log_softmax(-1)
    assert results[0].log_probability == pytest.approx(log_probs[range(len(tokens)), tokens].sum().item(), abs=1e-3)


def test_audio_column_takes_a_language_and_equals_the_audio_flag(run_command, tmp_path):
    path = save_wav(tmp_path / "tone.wav", generate_tone(1, SAMPLING_RATE), SAMPLING_RATE)
    (tmp_path / "in.csv").write_text("id,file\n7,tone.wav\n")
    search = ["--model", "openai/whisper-tiny", "--num-beams", 2, "--max-new-tokens", 2, "--language", "fr", "--json"]
    status, out, err = run_command("--input", tmp_path / "in.csv", "--audio-column", "file", *search)
    assert status == 0, err
    expected = json.loads(run_command("--audio", path, *search)[1])
    assert json.loads(out) == expected | {"line": 2, "input": "tone.wav", "id": "7", "file": "tone.wav"}
