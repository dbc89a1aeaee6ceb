"""Models of several sessions: Whisper, and one that sees images."""

import json
import re
import shutil
import wave
from pathlib import Path

import numpy as np
import onnxruntime_genai as og
import pytest

from harness import F32, cpu_session, model_path
from harness.genai import assert_same_steps, cpu_model, generate, start, write_images
from harness.install import genai_folder
from harness.processes import run_python
from onnxruntime_ep_hip import genai_config

pytestmark = pytest.mark.usefixtures("strict", "unchecked")

TRANSCRIBE = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
TIME = np.arange(30 * 16000) / 16000
# "The weather is nice today", in the phonemes of Piper's voices.
SENTENCE = [41, 59, 3, 35, 120, 61, 41, 60, 88, 3, 74, 38, 3, 26, 120, 14, 74, 31, 3, 32, 59, 17, 120, 18, 74, 10]


def open_whole(folder, sessions, capfd):
    """The model on the provider, each session as one partition, and on the CPU."""
    capfd.readouterr()
    models = og.Model(genai_config(folder)), cpu_model(folder)
    assert len(re.findall(r"claimed \d+ nodes in 1 partitions, declined 0", capfd.readouterr().err)) == sessions
    return models


def write_sound(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 20000).astype("<i2").tobytes())
    return str(path)


def listen(model, sound, **search):
    return start(model, model.create_multimodal_processor()([TRANSCRIBE], audios=og.Audios.open(sound)), **search)


def transcribe(model, sound, steps):
    return generate(listen(model, sound), steps)


def test_a_seeded_whisper_gives_the_cpus_tokens(tmp_path, capfd):
    ours, cpu = open_whole(genai_folder("small-whisper-genai"), 2, capfd)
    chirp = write_sound(tmp_path / "chirp.wav", np.sin(600 * TIME**2), 16000)
    heard = transcribe(ours, chirp, 6)
    assert_same_steps(heard, transcribe(cpu, chirp, 6))
    assert heard[0] != transcribe(cpu, write_sound(tmp_path / "silence.wav", 0 * TIME, 16000), 6)[0]


@pytest.mark.full
def test_whisper_tiny_transcribes_what_piper_says(tmp_path, capfd):
    phonemes = np.array([[1, 0, *(part for phoneme in SENTENCE for part in (phoneme, 0)), 2]])
    spoken = {"input": phonemes, "input_lengths": np.array([phonemes.size]), "scales": np.array([0, 1, 0], F32)}
    sound = write_sound(tmp_path / "speech.wav", cpu_session(model_path("piper")).run(None, spoken)[0].ravel(), 22050)
    ours, cpu = open_whole(genai_folder("whisper-tiny-genai"), 2, capfd)
    heard = transcribe(ours, sound, 12)
    assert_same_steps(heard, transcribe(cpu, sound, 12))
    assert og.Tokenizer(ours).decode(heard[0][:-1]).strip().lower() == "the weather is nice today."


@pytest.mark.full
def test_whisper_searches_with_beams(tmp_path, capfd):
    chirp, best = write_sound(tmp_path / "chirp.wav", np.sin(600 * TIME**2), 16000), []
    for model in open_whole(genai_folder("small-whisper-genai"), 2, capfd):
        generator = listen(model, chirp, max_length=10, num_beams=3)
        while not generator.is_done():
            generator.generate_next_token()
        best.append(generator.get_sequence(0).tolist())
    assert best[0] == best[1] and len(best[0]) == 10


def test_a_seeded_model_answers_about_one_image_and_several(tmp_path, capfd):
    models, (red, blue) = open_whole(genai_folder("small-vision-genai"), 3, capfd), write_images(tmp_path)

    def answer(model, images):
        question = "<start_of_image>" * len(images) + "What is it?"
        inputs = model.create_multimodal_processor()(question, images=og.Images.open(*map(str, images)))
        return generate(start(model, inputs, 600), 6)

    answers = set()
    for images in ([red], [blue], [red, blue]):
        ours, theirs = (answer(model, images) for model in models)
        assert_same_steps(ours, theirs)
        answers.add(tuple(ours[0]))
    assert len(answers) == 3


def test_the_folder_is_left_as_it_is_where_no_link_can_be_made(tmp_path, monkeypatch, capfd):
    def refuse(*_):
        raise PermissionError

    folder = shutil.copytree(genai_folder("small-whisper-genai"), tmp_path / "whisper")
    (folder / "parts").mkdir()
    for path in folder.glob("encoder.*"):
        path.rename(folder / "parts" / path.name)
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["encoder"]["filename"] = "parts/encoder.onnx"
    (folder / "genai_config.json").write_text(json.dumps(config))
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    monkeypatch.setattr(Path, "symlink_to", refuse)
    monkeypatch.setattr("os.link", refuse)
    open_whole(folder, 2, capfd)
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


@pytest.mark.parametrize("text", [None, "{", "[]", '{"model": 3}'])
def test_genai_says_what_is_wrong_with_a_folder(tmp_path, text):
    if text:
        (tmp_path / "genai_config.json").write_text(text)
    with pytest.raises(RuntimeError, match=r"genai_config\.json|context_length"):
        genai_config(tmp_path)


@pytest.mark.full
def test_install_moves_every_session(tmp_path):
    code = f"""
    import onnxruntime_ep_hip, onnxruntime_genai as og
    onnxruntime_ep_hip.install()
    og.Model(og.Config({str(genai_folder("small-whisper-genai"))!r}))
    og.Model({str(genai_folder("small-vision-genai"))!r})
    """
    announced = re.findall(r"(\w+)\.onnx runs on .* nothing left to the CPU", run_python(code, TMPDIR=tmp_path).stderr)
    assert sorted(announced) == ["decoder", "embedding", "encoder", "model", "vision"]
    assert not list(tmp_path.glob("hip-ep-*"))
