"""Turns decoded pixels of any kind into opaque 8-bit sRGB."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_BITS, _PHOTOMETRIC, _LEAST, _MOST = 258, 262, 280, 281
_SAMPLE_FORMAT, _SIGNED_LEAST, _SIGNED_MOST = 339, 340, 341
_UNSIGNED, _SIGNED, _WHITE_IS_ZERO = 1, 2, 0
_TRANSFER = re.compile(rb"colrnclx..(..)", re.DOTALL)
_PQ, _HLG = 16, 18
_PAPER_WHITE_NITS, _PAPER_WHITE_HLG = 203, 0.75  # ITU-R BT.2408


def to_srgb(image: Image.Image, header: bytes = b"") -> tuple[Image.Image, list[str]]:
    """With what is worth saying about it. `header` is the start of the image's file."""
    remarks, profile = [], image.info.get("icc_profile")
    tags = dict(getattr(image, "tag_v2", {}))
    if image.mode.startswith(("I", "F")) or (image.mode, _tag(tags, _SAMPLE_FORMAT)) == ("L", 2):
        image = _to_eight_bits(image, tags)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    colour_mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    image = image if image.mode == colour_mode else image.convert(colour_mode)
    if profile:
        try:
            image = _through_profile(image, profile)
        except (ImageCms.PyCMSError, OSError, TypeError):
            remarks.append("has an unusable colour profile; it is read as sRGB")
    image = image if image.mode == "RGB" else image.convert("RGB")
    if not profile and (curve := _hdr_curve(header)):
        image = image.point(curve * 3)
        remarks.append("is HDR; whatever is brighter than paper is read as white")
    if alpha is not None:
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=alpha)
        image = white
    return image, remarks


def _tag(tags: dict[int, Any], number: int, default: Any = None) -> Any:
    value = tags.get(number, default)
    return value[0] if isinstance(value, tuple) else value


def _to_eight_bits(image: Image.Image, tags: dict[int, Any]) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white."""
    values, kind = np.asarray(image), _tag(tags, _SAMPLE_FORMAT, _UNSIGNED)
    if tags and image.mode in ("L", "I"):  # Pillow has one type for signed and unsigned samples
        values = values.view(f"{'i' if kind == _SIGNED else 'u'}{values.itemsize}")
    black, white = _usual_range(values, _tag(tags, _BITS, 32), kind == _SIGNED)
    least, most = (_LEAST, _MOST) if kind == _UNSIGNED else (_SIGNED_LEAST, _SIGNED_MOST)
    stated = _tag(tags, least, black), _tag(tags, most, white)
    black, white = stated if stated[0] < stated[1] else (black, white)
    if _tag(tags, _PHOTOMETRIC) == _WHITE_IS_ZERO:
        black, white = white, black
    scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    np.nan_to_num(scaled, copy=False)
    grey = Image.fromarray(np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _usual_range(values: NDArray[Any], bits: int, is_signed: bool) -> tuple[float, float]:
    if values.dtype.kind == "f":
        return 0, 1 if np.nanmax(values) <= 1 else 255
    # Programs widen 16-bit pictures to 32 bits without scaling them.
    if bits == 32 and values.min() >= 0 and values.max() <= 65535:
        return 0, 65535
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if is_signed else (0, 2**bits - 1)


def _hdr_curve(header: bytes) -> list[int] | None:
    """From the 8-bit codes of an AVIF or HEIC that is in PQ or HLG, to sRGB's."""
    found = _TRANSFER.search(header) if header[4:8] == b"ftyp" else None
    transfer, codes = int.from_bytes(found[1]) if found else None, np.linspace(0, 1, 256)
    if transfer == _PQ:
        power = codes ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** 6.277395
        light *= 10_000 / _PAPER_WHITE_NITS
    elif transfer == _HLG:
        light = np.where(
            codes <= 0.5, codes**2 / 3, (np.exp(codes / 0.178833 - 3.1309) + 0.2847) / 12
        )
        light /= np.interp(_PAPER_WHITE_HLG, codes, light)
    else:
        return None
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return [round(255 * min(value, 1)) for value in encoded]


def _through_profile(image: Image.Image, profile: bytes) -> Image.Image:
    embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if image.mode == "RGB" and (embedded.profile.profile_description or "").startswith("sRGB"):
        return image  # converting would only add rounding
    converted = ImageCms.profileToProfile(
        image, embedded, ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert converted is not None
    return converted
