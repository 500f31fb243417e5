"""Reads `data:` URLs in all the spellings that clients send."""

import base64
import binascii
from urllib.parse import unquote_to_bytes

from vlmc.errors import VlmcError
from vlmc.limits import Limits

_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def is_data_url(url: str) -> bool:
    return url.lstrip()[:5].lower() == "data:"


def read_data_url(url: str, name: str, limits: Limits) -> bytes:
    """The declared type counts only for refusing audio and video: images are known by content."""
    header, comma, payload = url.lstrip()[5:].partition(",")
    media_type, *options = (part.strip().lower() for part in header.split(";"))
    if (kind := media_type.partition("/")[0]) in ("audio", "video"):
        raise VlmcError(f"{name} is {kind}, which vlmc does not take")
    if not comma:
        raise VlmcError(f"{name} is a data URL with no comma before its data")
    if len(payload) > 4 * limits.image_bytes:
        raise VlmcError(f"{name} is larger than the limit of {limits.image_bytes:,} bytes")
    data = unquote_to_bytes(payload.encode("utf-8", "replace"))
    if "base64" not in options:
        return data
    data = data.translate(_TO_STANDARD, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise VlmcError(f"{name} is a data URL whose data is not valid base64") from None
