"""Any image that Pillow reads, as the 8-bit RGB picture that a viewer would show."""

import io
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from molmo_gguf.errors import InputError

ImageSource = str | os.PathLike[str] | bytes | Image.Image

MOST_PIXELS = 150_000_000
LONGEST_SIDE = 100_000

logger = logging.getLogger(__name__)


def load_image(source: ImageSource) -> Image.Image:
    """Apply the EXIF rotation, scale deep samples to 8 bits, and blend transparency over white."""
    name = str(source) if isinstance(source, str | os.PathLike) else "The image"
    with _explained(name):
        if isinstance(source, Image.Image):
            return _as_shown(source, name)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else Path(source)) as image:
            if image.format == "EPS":  # Pillow would hand this program to Ghostscript
                raise UnidentifiedImageError
            return _as_shown(image, name)


def _too_large(name: str) -> InputError:
    return InputError(
        f"{name} is past the limit of {MOST_PIXELS:,} pixels, or {LONGEST_SIDE:,} on a side. "
        "Shrink it: the model sees about one million pixels anyway."
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its own size limit, and about odd EXIF fields
            yield
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise InputError(
            f"{name} is not an image in a format that we read. Save it as PNG or JPEG."
        ) from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the image {name}: {error.strerror}. Check the path.") from None
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise InputError(f"{name} is damaged or cut short: {error}. Save or download it again.") from None


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise _too_large(name)
    if not min(image.size):
        raise InputError(f"{name} has no pixels.")
    image.load()
    try:
        image = ImageOps.exif_transpose(image)
    except Exception as error:  # as above, for a damaged EXIF block
        logger.warning("%s has unreadable EXIF data (%s), so it is not rotated", name, error)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image)
    shown = Image.new("RGB", image.size, "white")  # a new image carries none of the file's metadata
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        shown.paste(image, mask=image)
    else:
        shown.paste(image.convert("RGB"))
    return shown


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photograph white."""
    stored = np.asarray(image)
    samples = np.nan_to_num(stored.astype(np.float32), posinf=0, neginf=0)
    # The usual range of the type, widened if the samples leave it.
    black, white = min(samples.min(), 0), max(samples.max(), 1 if image.mode == "F" else 65535)
    gray = np.rint((samples - black) * (255 / (white - black))).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        gray[stored == clear] = 255
    return Image.fromarray(gray)
