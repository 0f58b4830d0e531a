"""Reads at any offset, from any thread, served by a few open downloads.

Threads ask for neighbouring blocks slightly out of order, so each download remembers what it last passed.
"""

import logging
import tempfile
import threading
from collections import deque
from contextlib import suppress

from molmo_gguf.errors import MolmoError, WorkError
from molmo_gguf.resources import cache_dir
from molmo_gguf.source.hub.transfer import Remote, pieces

log = logging.getLogger(__name__)

WINDOW = 16 << 20  # bytes that a stream remembers
STREAMS = 4  # kept open when idle
LEAST_REQUEST = 128 << 10  # covers most headers


class Stream:
    """One forward pass over a file."""

    def __init__(self, remote: Remote, offset: int, size: int) -> None:
        self.remote = remote
        self.lock = threading.Lock()
        self.start = self.end = offset  # of the bytes at hand
        self.claimed = offset  # where it will be once the waiting readers are served
        self.readers = self.served = 0
        self.error: MolmoError | None = None
        self._pieces = pieces(remote, offset, max(size, LEAST_REQUEST))
        self._window: deque[bytes] = deque()

    def reaches(self, offset: int, size: int) -> bool:
        """Whether reading on to `offset` beats a new request. Scattered small reads leave the gaps."""
        worth = min(WINDOW // 2, max(LEAST_REQUEST, 8 * size, self.served))
        near = self.remote.ignores_range or offset - self.claimed <= worth
        return not self.error and self.start <= offset and near

    def _next(self) -> bytes:
        if self.error:
            raise self.error
        try:
            piece = next(self._pieces)
        except MolmoError as error:
            self.error = error
            raise
        except StopIteration:
            self.error = WorkError(
                f"{self.remote.label}: the download ended before the bytes that were needed."
            )
            raise self.error from None
        self.end += len(piece)
        return piece

    def fill(self, offset: int, buffer: memoryview) -> None:
        def copy(piece: bytes, at: int) -> None:
            low, high = max(at, offset), min(at + len(piece), offset + len(buffer))
            if low < high:
                buffer[low - offset : high - offset] = memoryview(piece)[low - at : high - at]

        at = self.end
        for piece in reversed(self._window):
            if at <= offset:
                break
            at -= len(piece)
            copy(piece, at)
        while self.end < offset + len(buffer):
            piece = self._next()
            copy(piece, self.end - len(piece))
            self._window.append(piece)
            while self.end - self.start - len(self._window[0]) >= WINDOW:
                self.start += len(self._window.popleft())

    def close(self) -> None:
        with self.lock:
            self._pieces.close()


class Spool(Stream):
    """A pass that remembers everything, in a file without a name, for a server that cannot seek."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(remote, 0, remote.size)
        log.warning(
            "The server ignores range requests, so %s waits in %s while in use.", remote.label, cache_dir()
        )
        cache_dir().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_dir())  # noqa: SIM115

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._file.seek(self.end)
        while self.end < offset + len(buffer):
            self._file.write(self._next())
        self._file.seek(offset)
        self._file.readinto(buffer)

    def close(self) -> None:
        super().close()
        with suppress(OSError):  # a full disk has been reported already
            self._file.close()


class Streams:
    """The open downloads of one repository, the most recently used last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: list[Stream] = []
        self._served: dict[Remote, int] = {}  # since the file was last spooled

    def read_into(self, remote: Remote, offset: int, buffer: memoryview) -> None:
        stream = None
        try:
            while len(buffer):
                with self._lock:
                    stream = self._claim(remote, offset, len(buffer))
                if self._fill(stream, offset, buffer):
                    return
        except OSError as error:
            failure = WorkError(
                f"{remote.label} cannot be kept in {cache_dir()}: {error.strerror}. "
                "Make room, or set MOLMO_GGUF_CACHE to another folder."
            )
            if stream:
                stream.error = failure
            raise failure from None

    def _fill(self, stream: Stream, offset: int, buffer: memoryview) -> bool:
        """False if other readers took the stream past `offset` while this one waited."""
        try:
            with stream.lock:
                if in_time := stream.start <= offset:
                    stream.fill(offset, buffer)
                    stream.served += len(buffer)
                return in_time
        finally:
            with self._lock:
                stream.readers -= 1
                self._served[stream.remote] = self._served.get(stream.remote, 0) + len(buffer)

    def _claim(self, remote: Remote, offset: int, size: int) -> Stream:
        usable = [s for s in reversed(self._open) if s.remote is remote and s.reaches(offset, size)]
        if usable:
            stream = min(usable, key=lambda s: max(0, offset - s.claimed))
            self._open.remove(stream)
        else:
            self._make_room()
            # Starting over at every backward jump would take time quadratic in the file's size.
            wasteful = remote.ignores_range and remote.skipped + offset > remote.size
            stream = Spool(remote) if wasteful else Stream(remote, offset, size)
        self._open.append(stream)
        stream.readers += 1
        stream.claimed = max(stream.claimed, offset + size)
        return stream

    def _make_room(self) -> None:
        """Close the longest idle streams, and the spools of files that have been read through."""
        idle = [stream for stream in self._open if not stream.readers]
        spools = [stream for stream in idle if isinstance(stream, Spool)]
        spent = [s for s in spools if s.error or self._served[s.remote] >= s.remote.size]
        for stream in [s for s in idle if s not in spools][: 1 - STREAMS] + spent:
            self._open.remove(stream)
            stream.close()
        self._served |= {spool.remote: 0 for spool in spent}

    def close(self) -> None:
        with self._lock:
            streams, self._open = self._open, []
        for stream in streams:
            stream.close()
