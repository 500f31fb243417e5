"""Recognises files by their first bytes, to say what an unreadable one is."""

import re

_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
_SIGNATURES = {
    "is empty": rb"\Z",
    "is a PDF; render its pages to images first": rb"%PDF",
    "is an SVG; render it to PNG first": rb"(\xef\xbb\xbf)?\s*(<[?!].{0,900})?<svg",
    "is a web page, not an image": rb"(?i)\s*<(!doctype html|html)",
    "is a Git LFS pointer, not the image; run `git lfs pull`": rb"version https://git-lfs",
    "is audio, which vlmc does not take": (
        rb"ID3|fLaC|OggS|RIFF....WAVE|FORM....AIF|....ftypM4A|\xff[\xf1\xf2\xf3\xf9\xfa\xfb]"
    ),
    "is truncated or damaged": (
        rb"\xff\xd8|\x89PNG|GIF8|RIFF....WEBP|II\*\x00|MM\x00\*|....ftyp(avi[fs]|hei|hev|m[is]f1)"
    ),
    "is video, which vlmc does not take": (
        rb"....(ftyp|moov)|\x1aE\xdf\xa3|RIFF....AVI |FLV|\x00\x00\x01[\xb3\xba]"
    ),
}


def is_heif(content: bytes) -> bool:
    return bool(_HEIF.match(content))


def describe_unsupported(content: bytes) -> str:
    for description, signature in _SIGNATURES.items():
        if re.match(signature, content[:1024], re.DOTALL):
            return description
    return "is not a JPEG, PNG, WebP, GIF, BMP, TIFF, PPM, AVIF or HEIC image"
