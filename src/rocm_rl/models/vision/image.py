"""An image, and its place among a sample's tokens.

An image travels as the bytes of its file. Engine and trainer both get their pixels from
`Image.pixels`, so they see the same ones.
"""

import base64
import hashlib
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import PIL.Image
from PIL.Image import Transpose

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_FILE_BYTES = 32 << 20
MAX_STORED_PIXELS = 64_000_000  # a small file can decode to gigabytes
MAX_ASPECT_RATIO = 100
EXIF_ORIENTATION = 0x0112
# What makes an image upright, for each orientation. Pillow's `exif_transpose` also writes the other
# tags again, and raises for those that a camera has stored with an unusual type.
UPRIGHT_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError)  # what Pillow raises for damage


class BadImage(ValueError):
    """An image cannot be used. The message continues "the image ..."."""


@dataclass(frozen=True)
class Image:
    """The bytes of an image file, and the size at which the model's processor gets it."""

    data: bytes = field(repr=False)
    size: tuple[int, int]  # width and height

    @classmethod
    def of(cls, data: bytes, max_pixels: int) -> "Image":
        """Read a file's header, and choose a size of at most `max_pixels`. Raises `BadImage`."""
        if len(data) > MAX_FILE_BYTES:
            raise BadImage(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
        width, height = _upright_size(_open(data))
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise BadImage(
                f"has {width} x {height} pixels, and one side may be at most "
                f"{MAX_ASPECT_RATIO} times the other"
            )
        scale = min(1.0, math.sqrt(max_pixels / (width * height)))
        return cls(data, (max(1, int(width * scale)), max(1, int(height * scale))))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.size).encode() + self.data).hexdigest()[:32]

    @property
    def format(self) -> str:
        """Return "png", "jpeg" or the like."""
        name = str(_open(self.data).format).lower()
        return "jpeg" if name == "mpo" else name  # a camera's JPEG with a second picture in it

    def data_url(self) -> str:
        return data_url(self.data, self.format)

    def pixels(self) -> PIL.Image.Image:
        """Decode the image: upright, in RGB and at its size. Raises `BadImage`."""
        stored = _open(self.data)
        orientation = _orientation(stored)
        try:
            pixels = _to_rgb(stored)
        except DECODING_ERRORS as error:
            raise BadImage(f"is damaged ({error})") from None
        if orientation in UPRIGHT_TURNS:
            pixels = pixels.transpose(UPRIGHT_TURNS[orientation])
        pixels.info = {}  # whoever reads these pixels must not turn or mask them again
        return pixels.resize(self.size, PIL.Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class PlacedImage:
    """An image, and the run of a sample's tokens that stands for it."""

    image: Image
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


PlacedImages = tuple[PlacedImage, ...]  # in the order of their tokens


def images_before(images: PlacedImages, position: int) -> PlacedImages:
    """Return the images of a sample's first `position` tokens."""
    return tuple(placed for placed in images if placed.end <= position)


def images_key(images: Sequence[PlacedImage]) -> str:
    """Return what tells apart sequences with the same tokens and other images. "" means none."""
    if not images:
        return ""
    digests = " ".join(placed.image.digest for placed in images)
    return hashlib.sha256(digests.encode()).hexdigest()[:32]


def encoded(pixels: PIL.Image.Image, image_format: str = "png") -> bytes:
    """Return the bytes of a file with these pixels."""
    file = io.BytesIO()
    pixels.save(file, image_format, compress_level=1)
    return file.getvalue()


def data_url(data: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def _open(data: bytes) -> PIL.Image.Image:
    """Read the header. No pixel is decoded yet."""
    too_large = BadImage(f"has more than {MAX_STORED_PIXELS:,} pixels")
    try:
        stored = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except DECODING_ERRORS:
        raise BadImage("is not a PNG, JPEG, WebP, GIF or BMP file") from None
    if stored.width * stored.height > MAX_STORED_PIXELS:
        raise too_large
    return stored


def _orientation(stored: PIL.Image.Image) -> int | None:
    try:
        return stored.getexif().get(EXIF_ORIENTATION)
    except DECODING_ERRORS as error:
        raise BadImage(f"is damaged ({error})") from None


def _upright_size(stored: PIL.Image.Image) -> tuple[int, int]:
    """Return the size as the image is shown. A camera stores a portrait photo on its side."""
    if _orientation(stored) in SIDEWAYS_ORIENTATIONS:
        return stored.height, stored.width
    return stored.size


def _to_rgb(pixels: PIL.Image.Image) -> PIL.Image.Image:
    if pixels.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip at 255
        pixels = pixels.convert("I").point(lambda value: value * (1 / 256)).convert("L")
    if not pixels.has_transparency_data:
        return pixels.convert("RGB")
    # Dropping the alpha channel would turn a black drawing on a clear ground all black.
    white = PIL.Image.new("RGBA", pixels.size, "white")
    return PIL.Image.alpha_composite(white, pixels.convert("RGBA")).convert("RGB")
