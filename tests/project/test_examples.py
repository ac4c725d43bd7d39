"""Runs the example programs as a user would."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import photos
import train_unet
from compare import require_match
from tests.support import ROOT, assert_close


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    return subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_training_on_a_folder_of_grey_rgba_and_odd_images(tmp_path):
    cat = Image.open(photos.bundled("chelsea.png")).convert("RGB")
    cat.convert("L").save(tmp_path / "a.JPG")
    cat.convert("RGBA").save(tmp_path / "b.png")
    cat.crop((100, 100, 167, 153)).save(tmp_path / "c.png")
    (tmp_path / "notes.txt").write_text("not an image")
    output = run("train_unet", tmp_path, "--steps", "60", "--output", tmp_path / "out/result.png")
    before, after = map(float, re.findall(r"([\d.]+) dB", output))
    assert after > before + 2
    with Image.open(tmp_path / "out/result.png") as picture:
        assert picture.size == (3 * 67, 53)


def test_training_names_the_cause_of_bad_input(tmp_path):
    Image.new("RGB", (20, 90)).save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match="at least 2"):
        train_unet.load(tmp_path)
    (tmp_path / "b.png").write_text("not an image")
    with pytest.raises(SystemExit, match=r"cannot read .*b\.png"):
        train_unet.load(tmp_path)
    Image.new("RGB", (90, 90)).save(tmp_path / "b.png")
    with pytest.raises(SystemExit, match=r"a\.png is .* at least 48"):
        train_unet.load(tmp_path)


def test_sixteen_bit_grey_keeps_its_range(tmp_path):
    Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert_close(photos.read(tmp_path / "deep.png")[0, :, 1], np.array([0, 0.2, 1]))


@pytest.mark.parametrize("ours", [[1, 2.01], [1, np.nan], [[1, 2]]])
def test_a_mismatch_ends_the_program(ours):
    with pytest.raises(SystemExit, match="MISMATCH"):
        require_match("test", np.array(ours), np.array([1, 2]), 1e-4)


@pytest.mark.parametrize(
    ("name", "matches"),
    [
        pytest.param("streaming_decoder", 5, marks=pytest.mark.slow),
        pytest.param("periodic_grid", 2, marks=pytest.mark.slow),
        pytest.param("resnet18", 2, marks=[pytest.mark.download, pytest.mark.torch]),
        pytest.param("piper", 4, marks=pytest.mark.download),
        pytest.param("wav2vec2", 3, marks=pytest.mark.download),
        pytest.param("dinov2", 1, marks=[pytest.mark.download, pytest.mark.torch]),
    ],
)
def test_self_checking_example(name, matches):
    assert run(name).count(": match") == matches


@pytest.mark.slow
@pytest.mark.parametrize("call", [["segment_large_image", "--side", "1500"], ["register_images"]])
def test_an_example_that_draws(call, tmp_path):
    assert ": match" in run(*call, "--output", tmp_path / "a.png")
    assert (tmp_path / "a.png").exists()


@pytest.mark.slow
def test_a_scene_on_a_cluster(tmp_path):
    output = run(
        "scene_on_cluster", "--side", "1101", "--memory", "20MB", "--output", tmp_path / "y"
    )
    assert "100% Completed" in output and ": match" in output


@pytest.mark.slow
def test_the_manuals_pictures_are_drawn(tmp_path):
    run("draw_figures", tmp_path)
    by_other_examples = {"registration.png", "seams.png", "speed.png"}
    kept = {path.name for path in ROOT.glob("docs/images/*")} - by_other_examples
    assert {path.name for path in tmp_path.iterdir()} == kept


@pytest.mark.slow
@pytest.mark.torch
def test_the_benchmark_reports_a_row_and_a_chart(tmp_path):
    output = run(
        "benchmark", "--suite", "layers", "--only", "To RGB", "--chart", tmp_path / "a.png"
    )
    assert "| to rgb 4/2 |" in output
    assert (tmp_path / "a.png").exists()


@pytest.mark.slow
@pytest.mark.torch
def test_the_benchmark_gives_a_ragged_layer_the_options_of_its_row():
    assert "| depthwise up 4/2 |" in run("benchmark", "--suite", "ragged", "--only", "depthwise")
