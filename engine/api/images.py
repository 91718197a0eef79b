"""The images that a message may hold, and their pixels."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from redkiln.engine.api.messages import Image
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB, size

if TYPE_CHECKING:
    import PIL.Image

LARGEST_FILE, MOST_PIXELS, LONGEST_SIDE = 20 * MIB, 64_000_000, 16_384
SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_SMALLER = "Scale it down, or crop it."
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)


def checked_image(data: bytes, title: str, decodes: bool = True) -> Image:
    """`title` names it in a refusal. Unless it `decodes`, only the header is checked, which takes no time."""
    with _opened(data, title) as picture:
        if decodes:
            picture.load()
    return Image(data)


def dimensions(image: Image) -> tuple[int, int]:
    """Its width and height, the right way up."""
    with _opened(image.data, "An image") as picture:
        width, height = picture.size
        return (height, width) if picture.getexif().get(_ORIENTATION) in _ON_ITS_SIDE else (width, height)


def rgb_bytes(image: Image, width: int, height: int) -> bytes:
    """As a viewer shows it: the right way up, on white, and of an animation the first frame."""
    from PIL import Image as pillow
    from PIL import ImageOps

    with _opened(image.data, "An image") as picture:
        upright = ImageOps.exif_transpose(picture)
        if upright.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip to white
            upright = upright.point(lambda value: value / 257)
        scaled = upright.convert("RGBA").resize((width, height), pillow.Resampling.LANCZOS)
        return pillow.alpha_composite(pillow.new("RGBA", scaled.size, "white"), scaled).convert("RGB").tobytes()


@contextmanager
def _opened(data: bytes, title: str) -> Iterator["PIL.Image.Image"]:
    from PIL import Image as pillow  # slow to import
    from PIL import UnidentifiedImageError

    if len(data) > LARGEST_FILE:
        raise RedkilnError(
            f"{title} is {size(len(data))}, and the limit for an image is {size(LARGEST_FILE)}.", _SMALLER
        )
    limit = f"{MOST_PIXELS // 10**6} million pixels, and {LONGEST_SIDE:,} a side"
    warnings.filterwarnings("ignore", module=r"PIL\.")  # they would be drawn over the screen
    try:
        with pillow.open(io.BytesIO(data), formats=_FORMATS) as picture:
            width, height = picture.size
            if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
                raise RedkilnError(f"{title} is {width:,} by {height:,} pixels, and the limit is {limit}.", _SMALLER)
            yield picture
    except pillow.DecompressionBombError as error:
        raise RedkilnError(f"{title} is over the limit of {limit}.", _SMALLER) from error
    except UnidentifiedImageError as error:
        raise RedkilnError(f"{title} is not a PNG, JPEG, WebP, GIF or BMP image.", "Save it as one.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise RedkilnError(f"{title} is damaged: {error}.", "Save it again.") from error
