"""The one way in for images: bounded decoding to upright 8-bit sRGB."""

import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from vlmc.errors import QuotingError, VlmcError, first_line
from vlmc.images.sniff import describe_unsupported, is_heif
from vlmc.limits import Limits

ImageSource = str | os.PathLike[str] | bytes | Image.Image
# Pillow knows more, but some of those run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_STRIP_PIXELS = 1 << 20
_COPIES = 4
LARGE_DECODING_BYTES = 32 << 20  # about two megapixels


@dataclass(frozen=True)
class DecodedImage:
    pixels: Image.Image
    notices: tuple[str, ...] = ()

    def digest(self) -> bytes:
        width, height = self.pixels.size
        digest = hashlib.sha256(f"{width}x{height}".encode())
        rows = max(1, _STRIP_PIXELS // width)
        for top in range(0, height, rows):
            digest.update(self.pixels.crop((0, top, width, min(top + rows, height))).tobytes())
        return digest.digest()


@dataclass(frozen=True)
class ImageFile:
    """An image in the form that it came in, which is the one to wait in."""

    content: bytes | DecodedImage
    name: str
    size: tuple[int, int]  # as its header says, before it is turned upright
    limits: Limits

    @property
    def decoding_bytes(self) -> int:
        """Pillow keeps 4 bytes a pixel and 8 a line, and converting makes copies."""
        width, height = self.size
        return _COPIES * (4 * width * height + 8 * max(width, height))

    def decode(self) -> DecodedImage:
        if isinstance(self.content, DecodedImage):
            return self.content
        with _naming_damage(self.name, self.limits):
            return _normalize(_open(self.content, self.name, self.limits), self.name)


def read_bounded(
    file: BinaryIO | io.BufferedIOBase,
    name: str,
    limits: Limits,
    on_chunk: Callable[[int], None] = lambda size: None,
) -> bytes:
    content = io.BytesIO()
    while content.tell() <= limits.image_bytes and (chunk := file.read(1 << 20)):
        on_chunk(len(chunk))
        content.write(chunk)
    _check_bytes(content.tell(), name, limits)
    return content.getvalue()


def read_image(source: ImageSource, name: str, limits: Limits) -> ImageFile:
    """Reads the header alone. A later change to the source changes nothing."""
    if isinstance(source, str | os.PathLike):
        try:
            with Path(source).open("rb") as file:
                source = read_bounded(file, name, limits)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise VlmcError(f"cannot read {name}: {cause}") from None
    with _naming_damage(name, limits):
        image = source if isinstance(source, Image.Image) else _open(source, name, limits)
        if not 0 < image.width * image.height <= limits.image_pixels:
            raise VlmcError(
                f"{name} has {image.width}x{image.height} pixels; "
                f"the limit is {limits.image_pixels:,}"
            )
        content = source if isinstance(source, bytes) else _normalize(image.copy(), name)
        return ImageFile(content, name, image.size, limits)


def decode_image(source: ImageSource, name: str, limits: Limits) -> DecodedImage:
    return read_image(source, name, limits).decode()


@contextmanager
def _naming_damage(name: str, limits: Limits) -> Iterator[None]:
    try:
        yield
    except (VlmcError, MemoryError):
        raise
    except Image.DecompressionBombError:
        limit = min(limits.image_pixels, 2 * (Image.MAX_IMAGE_PIXELS or limits.image_pixels))
        raise VlmcError(f"{name} has too many pixels; the limit is {limit:,}") from None
    except Exception as error:  # decoders report damage with every kind of exception
        raise QuotingError(f"{name} is truncated or damaged", first_line(error)) from None


def _check_bytes(size: int, name: str, limits: Limits) -> None:
    if size > limits.image_bytes:
        raise VlmcError(f"{name} is larger than the limit of {limits.image_bytes:,} bytes")


def _open(content: bytes, name: str, limits: Limits) -> Image.Image:
    _check_bytes(len(content), name, limits)
    formats: tuple[str, ...] = _FORMATS
    if is_heif(content):
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = (*formats, "HEIF")
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        raise VlmcError(f"{name} {describe_unsupported(content)}") from None


def _normalize(image: Image.Image, name: str) -> DecodedImage:
    notices = []
    # A phone's JPEG often carries a second picture, such as a gain map, that is no frame.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        notices.append(f"{name} has several frames; only the first is used")
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    colour_mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    image = image if image.mode == colour_mode else image.convert(colour_mode)
    if profile:
        try:
            image = _to_srgb(image, profile)
        except (ImageCms.PyCMSError, OSError):
            notices.append(f"{name} has an unusable colour profile; it is read as sRGB")
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is not None:
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=alpha)
        image = white
    return DecodedImage(image, tuple(notices))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white."""
    values = np.asarray(image)
    if image.mode == "F":
        white = 1.0 if np.nanmax(values) <= 1 else 255.0
    else:
        white = 65535.0 if values.max() <= 65535 else 2.0**31
    scaled = np.nan_to_num(values.astype(np.float32) * np.float32(255 / white), copy=False)
    grey = Image.fromarray(np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if image.mode == "RGB" and (embedded.profile.profile_description or "").startswith("sRGB"):
        return image  # converting would only add rounding
    converted = ImageCms.profileToProfile(
        image, embedded, ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert converted is not None
    return converted
