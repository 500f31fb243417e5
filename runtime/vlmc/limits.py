"""Bounds on what one request may ask for. Each is checked before the memory is spent."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    image_bytes: PositiveInt = 96 << 20
    image_pixels: PositiveInt = 160_000_000
    images: PositiveInt = 64
    # The rest concern the server alone.
    body_bytes: PositiveInt = 160 << 20
    json_depth: PositiveInt = Field(64, le=200)
    schema_bytes: PositiveInt = 1 << 20
    url_seconds: PositiveInt = 10
    url_redirects: NonNegativeInt = 3
