"""What we need to know of a video, through ffmpeg. libmtmd samples the frames that the model sees."""

import io
import math
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from molmo_gguf.errors import InputError

SUFFIXES = (".3gp", ".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv")


@dataclass(frozen=True)
class Video:
    path: Path
    size: tuple[int, int]  # as a player shows it: rotated, with square pixels
    seconds: float | None  # None where the file does not say


def _call(program: str, path: Path, before: list[str], after: list[str]) -> bytes:
    if not shutil.which(program):
        raise InputError(
            f"Reading {path} needs {program}, which is not on PATH. Install ffmpeg: "
            "`sudo apt install ffmpeg`, `brew install ffmpeg` or `winget install ffmpeg`."
        )
    # A name with a colon is still a file, and a playlist may not reach for the network.
    source = ["-protocol_whitelist", "file", "-i", f"file:{path}"]
    done = subprocess.run(
        [program, "-v", "error", *before, *source, *after], stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"]
        raise InputError(f"{path} is not a video that ffmpeg can read ({said[-1]}). Save it as MP4.")
    return done.stdout


def frame_at(path: Path, seconds: float) -> Image.Image | None:
    """The first frame from that time on, if there is one."""
    picture = ["-map", "0:v:0", "-frames:v", "1", "-vf", "scale=iw*sar:ih", "-pix_fmt", "rgb24"]
    data = _call(
        "ffmpeg", path, ["-ss", f"{seconds:.3f}"], [*picture, "-c:v", "ppm", "-f", "image2pipe", "-"]
    )
    return Image.open(io.BytesIO(data)) if data else None


def load_video(source: str | os.PathLike[str]) -> Video:
    path = Path(source)
    if not path.is_file():
        raise InputError(f"Cannot read the video {path}: there is no such file. Check the path.")
    first = frame_at(path, 0)
    if first is None:
        raise InputError(f"{path} has no video frames. Save it as MP4.")
    stated = _call("ffprobe", path, [], ["-show_entries", "format=duration", "-of", "default=nw=1:nk=1"])
    try:
        seconds = float(stated)
    except ValueError:
        seconds = math.nan
    return Video(path, first.size, seconds if math.isfinite(seconds) else None)
