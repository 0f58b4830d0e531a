"""What commands show on standard error: messages, log records and progress bars."""

import logging
import re
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from molmo_gguf.errors import human_size
from molmo_gguf.progress import OnProgress, Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Names from a checkpoint must not drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def table(
    rows: Sequence[Sequence[str]], right: Collection[int] = (), widest: int = sys.maxsize
) -> Iterator[str]:
    """Aligned lines. The columns numbered in `right` are set flush right; none is padded beyond `widest`."""
    widths = [min(max(map(len, column)), widest) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (text.rjust(widths[n]) if n in right else text.ljust(widths[n]) for n, text in enumerate(row))
        yield "  ".join(cells).rstrip()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_logs() -> None:
    logger = logging.getLogger("molmo_gguf")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _Meter:
    """Words a stage's progress: amount, rate and time left."""

    def __init__(self, first: Progress) -> None:
        self.began = self.shown = time.monotonic()
        self._first = first.done  # a resumed stage does not start at zero

    def describe(self, now: Progress) -> str:
        rate = (now.done - self._first) / max(time.monotonic() - self.began, 1e-3)
        minutes, seconds = divmod(round((now.total - now.done) / rate), 60) if rate else (0, 0)
        left = f", {minutes}:{seconds:02} left" if rate else ""
        if now.unit == "bytes":
            return f"{human_size(now.done)} of {human_size(now.total)}, {human_size(rate)}/s{left}"
        return f"{now.done} of {now.total}{left}"


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """A callback that draws one bar per stage on a terminal, and a line now and then in a log."""
    meters: dict[str, _Meter] = {}
    if not sys.stderr.isatty():

        def log(now: Progress) -> None:
            meter = meters.setdefault(now.stage, _Meter(now))
            if now.done == now.total or time.monotonic() - meter.shown > _SECONDS_BETWEEN_LINES:
                meter.shown = time.monotonic()
                say(f"{now.stage}: {meter.describe(now)}")

        yield log
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[words]}"),
    )
    display = bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    tasks: dict[str, bars.TaskID] = {}

    def draw(now: Progress) -> None:
        if now.stage not in tasks:
            display.start()
            meters[now.stage] = _Meter(now)
            tasks[now.stage] = display.add_task(printable(now.stage), words="")
        words = meters[now.stage].describe(now)
        display.update(tasks[now.stage], completed=now.done, total=now.total, words=words)

    try:
        yield draw
    finally:
        if tasks:
            display.stop()
