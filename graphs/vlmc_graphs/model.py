"""What a family reads, and what it hands to the compiler."""

from dataclasses import dataclass
from typing import Any

from vlmc_graphs.config import Config
from vlmc_graphs.decoder import Decoder
from vlmc_graphs.vit import Tower
from vlmc_graphs.weights import Tensors

# The fields of the manifest's ImageRecipe, which validates them.
Recipe = dict[str, Any]


@dataclass(frozen=True)
class Source:
    config: Config
    preprocessor: Config
    tensors: Tensors

    @property
    def text(self) -> Config:
        """Some families publish the decoder's settings at the top level."""
        return self.config.section("text_config") if self.config.has("text_config") else self.config

    def image_token(self, default: int) -> int:
        key = self.config.first_of("image_token_index", "image_token_id")
        return self.config.size(key, default, least=0)


@dataclass(frozen=True)
class VisionLanguageModel:
    decoder: Decoder
    tower: Tower
    recipe: Recipe
    image_token: int
