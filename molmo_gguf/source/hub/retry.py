"""Which failures of a request pass with time, how long to wait for them, and how to word the others.

huggingface_hub's own back-off ends once a response begins, but a stream can break at any byte.
"""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from molmo_gguf.errors import InputError, MolmoError, WorkError

log = logging.getLogger(__name__)

DELAYS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 30.0, 30.0)
"""Seconds before each further try. The first is at once, since servers hang up on streams that sit idle."""
LONGEST_WAIT = 310.0  # the hub counts requests over five minutes

T = TypeVar("T")


class Stopped(WorkError):
    """The work was called off while a request waited."""

    def __init__(self, label: str) -> None:
        super().__init__(f"{label}: the download was stopped.")


class GaveUp(WorkError):
    """A failure that should have passed did not."""


def describe(error: Exception) -> str:
    """Without the address, which may carry a signature."""
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code} {error.response.reason_phrase}".strip()
    return str(error).rstrip(".") or type(error).__name__


def _passes(error: Exception) -> bool:
    if isinstance(error, httpx.UnsupportedProtocol | httpx.LocalProtocolError):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        # The download host refuses a signature that has expired; the hub gives a new one at the next try.
        expired = status == 403 and error.response.url.netloc != httpx.URL(constants.ENDPOINT).netloc
        return expired or status in (408, 429) or status >= 500
    return isinstance(error, httpx.TransportError)


def _asked_wait(error: Exception) -> float:
    if not isinstance(error, errors.HfHubHTTPError):
        return 0.0
    limit = parse_ratelimit_headers(error.response.headers)
    if limit and not limit.remaining:
        return float(limit.reset_in_seconds)
    after = error.response.headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else 0.0


def _refusal(error: Exception, label: str) -> MolmoError:
    login = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{label} is gated. Accept its terms on the model's page, then {login}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"{label}: the hub has no such revision. Give a branch, tag or commit as --revision."
        )
    if isinstance(error, httpx.LocalProtocolError):  # its text would quote the token
        return InputError(f"{label}: the hub token has characters that cannot be sent. Please {login} again.")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return InputError(
            f"{label} is not on this machine, and {constants.ENDPOINT} does not have it or keeps it private "
            f"({describe(error)}). Check the spelling; for a private model, {login}."
        )
    return WorkError(f"{label} cannot be fetched from {constants.ENDPOINT}: {describe(error)}.")


class Backoff:
    """Counts failures in a row."""

    def __init__(self, label: str, stop: threading.Event) -> None:
        self.failures = 0
        self._label, self._stop = label, stop

    def after(self, error: Exception) -> None:
        """Wait until the next try is due, or raise the error that the user should see."""
        if not _passes(error):
            raise _refusal(error, self._label) from None
        if self.failures >= len(DELAYS):
            raise GaveUp(
                f"{self._label}: the download failed {self.failures + 1} times in a row ({describe(error)}). "
                "Run the same command again to resume."
            ) from None
        delay = max(DELAYS[self.failures], min(_asked_wait(error), LONGEST_WAIT))
        self.failures += 1
        if delay >= 2:
            log.warning("%s: %s. Trying again in %.0f s.", self._label, describe(error), delay)
        if self._stop.wait(delay):
            raise Stopped(self._label) from None

    def call(self, request: Callable[[], T]) -> T:
        while True:
            try:
                return request()
            except httpx.HTTPError as error:
                self.after(error)
