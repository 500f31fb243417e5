"""Bounds on what one request may ask for. Each is checked before the memory is spent."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    image_bytes: PositiveInt = 128 << 20
    image_pixels: PositiveInt = 160_000_000
    images: PositiveInt = 64
