"""Molmo2's video through llama.cpp's own entry points: frame choice, timestamps and pooling."""

import base64
import re
import subprocess
import time

import numpy as np
import pytest
import support
from patch import tools
from PIL import Image

from molmo_gguf.conversion import convert

CASE = support.case("qwen3", "video")
FRAMES = [np.asarray(Image.open(support.GOLDENS["qwen3"] / f).convert("RGB")) for f in CASE.entry["frames"]]
TINY = np.zeros((16, 16, 3), np.uint8)


def film(path, frames, fps, *options):
    """Lossless. AVI and MOV store a frame count; Matroska does not."""
    height, width, _ = frames[0].shape
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "-"]
    command = ["ffmpeg", "-v", "error", *source, *options, "-c:v", "png", str(path)]
    subprocess.run(command, input=np.stack(frames).tobytes(), check=True)
    return path


def messages(video):
    part = {"type": "input_video", "input_video": {"data": base64.b64encode(video.read_bytes()).decode()}}
    return [{"role": "user", "content": [part, {"type": "text", "text": CASE.question}]}]


@pytest.fixture(scope="module")
def server(converted):
    with support.server(converted("qwen3"), *support.PARITY_FLAGS, "-c", 2048, "--verbose") as server:
        yield server


def sample(server, video):
    """The timestamps, the prompt's length and the log of a request that runs no model."""
    start = len(server.log())
    count = server.request("/v1/chat/completions/input_tokens", {"messages": messages(video)})
    for _ in range(600):  # a thread of the server writes the log, in its own time
        log = server.log()[start:]
        if CASE.question in log.partition("lazy callback")[2]:
            break
        time.sleep(0.05)
    return re.findall(r"lazy callback returned text: +(\S+)", log), count["input_tokens"], log


@pytest.mark.parametrize(("container", "fps"), [("mkv", 2), ("mov", 10)])
def test_parity(container, fps, server, tmp_path):
    """Between the frames that must be chosen lie others that would spoil the result."""
    frames = [255 - FRAMES[0]] * (3 * fps // 2 + 1)
    frames[:: fps // 2] = FRAMES
    video = film(tmp_path / f"video.{container}", frames, fps)
    body = {"max_tokens": 1, "temperature": 0, "cache_prompt": False, "logprobs": True, "top_logprobs": 20}
    answer = server.request("/v1/chat/completions", body | {"messages": messages(video)})
    best = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert answer["usage"]["prompt_tokens"] == CASE.n_tokens
    assert support.logprob_error({entry["id"]: entry["logprob"] for entry in best}, CASE.logits) < 2e-2


def test_cli_greedy_tokens(converted, tmp_path):
    video = film(tmp_path / "video.mkv", FRAMES, 2)
    done = tools.mtmd_cli(converted("qwen3"), "-c", 1024, "-n", 8, "--video", video, "-p", CASE.question)
    assert done.stdout.strip() == tools.text_of("qwen3", CASE.arrays["greedy_per_run"]).strip(), done.stderr


@pytest.mark.parametrize(
    ("container", "n_frames", "fps", "times"),
    [
        ("avi", 96, 30, "0.0 0.5 1.0 1.5 2.0 2.5 3.0 3.2"),
        ("mkv", 96, 30, "0.0 0.5 1.0 1.5 2.0 2.5 3.0 3.2"),
        ("avi", 9, 5, "0.0 0.4 1.0 1.6"),  # 2.5 rounds to frame 2, and 7.5 to the last
        ("avi", 3, 1, "0.0 1.0 2.0"),
        ("mkv", 1, 25, "0.0"),
    ],
)
def test_frames_at_two_a_second_and_the_last(container, n_frames, fps, times, server, tmp_path):
    stamps, _, log = sample(server, film(tmp_path / f"video.{container}", [TINY] * n_frames, fps))
    assert stamps == times.split()
    assert "instead of" not in log


def test_a_variable_frame_rate_keeps_true_times(server, tmp_path):
    drop = ["-vf", r"select=not(between(n\,10\,24))", "-vsync", "vfr"]
    stamps, _, _ = sample(server, film(tmp_path / "video.mov", [TINY] * 31, 10, *drop))
    assert stamps == [f"{n / 2:.1f}" for n in range(7)]


def test_a_long_video_is_thinned_to_fit_the_context(server, tmp_path):
    stamps, n_tokens, log = sample(server, film(tmp_path / "video.avi", [TINY] * 200, 4))
    assert stamps == [f"{frame / 4:.1f}" for frame in np.linspace(0, 199, 17).astype(int)]
    assert 1400 < n_tokens < 2048 - 400
    assert re.search(r"sampling 17 frames instead of 101 .* 2048 tokens.*\(-c\)", log)


def test_the_cli_thins_a_video_too(converted, tmp_path):
    video = film(tmp_path / "video.avi", [TINY] * 20, 2)
    done = tools.mtmd_cli(converted("qwen3"), "-c", 256, "-n", 1, "--video", video, "-p", "Hi")
    assert done.returncode == 0, done.stderr
    assert "sampling 2 frames instead of 20" in done.stderr


def test_missing_ffmpeg_is_named(converted, tmp_path):
    video = film(tmp_path / "video.avi", [TINY], 2)
    flags = ["-c", 256, "--video", video, "-p", "Hi", "--video-ffmpeg-dir", tmp_path]
    done = tools.mtmd_cli(converted("qwen3"), *flags)
    assert done.returncode == 1
    assert "is ffprobe in PATH?" in done.stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (("-ub", 64), 1, "increase n_ubatch (-ub)"),
        (("-b", 64), 0, "splitting a non-causal image of 83 tokens"),
    ],
)
def test_a_frame_larger_than_the_batch_is_reported(flags, status, message, converted, tmp_path):
    """A frame has no crops to give up, so this reaches the check that also guards llama-cpp-python."""
    video = film(tmp_path / "video.avi", [TINY], 2)
    done = tools.mtmd_cli(converted("qwen3"), "-c", 256, "-n", 1, "--video", video, "-p", "Hi", *flags)
    assert done.returncode == status
    assert message in done.stderr


def test_frame_markers_follow_the_processor_flags(tmp_path):
    folder = support.copy_checkpoint("qwen3", tmp_path / "checkpoint")
    support.edit_json(
        folder / "processor_config.json", use_frame_special_tokens=True, video_use_col_tokens=True
    )
    convert(folder, tmp_path / "model.gguf")
    flags = ["-c", 256, "-n", 1, "--video", film(tmp_path / "video.avi", [TINY], 2), "-p", "Hi"]
    tools.mtmd_cli(tmp_path / "model.gguf", *flags, env={"MTMD_DEBUG_EMBEDDINGS": str(tmp_path / "rows")})
    rows = tools.read_rows(tmp_path / "rows")
    column, start, end = support.load_weights(folder)["model.transformer.wte.new_embedding"][[3, 7, 8]]
    np.testing.assert_array_equal(rows[[0, *range(10, 91, 10), 91]], [start, *[column] * 9, end])
    assert len(rows) == 92
