"""Presents a checkpoint saved by MLX with the names, layouts and float values of transformers."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vlmc.errors import VlmcError
from vlmc_graphs.readers.config import Config
from vlmc_graphs.weights import Values, join

_QWEN_NAMES = {
    r"^vision_tower\.": "model.visual.",
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"\.switch_mlp\.down_proj\.weight$": ".experts.down_proj",
}
_SMOLVLM_NAMES = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.": "model.text_model.",
    r"^(vision_model|connector)\.": r"model.\1.",
}
_PADDLE_NAMES = {
    r"^language_model\.": "",
    r"^visual\.projector\.": "mlp_AR.",
    r"^visual\.layers\.": "visual.encoder.layers.",
    r"^visual\.": "visual.vision_model.",
}
# By how the model type starts. LLaVA keeps its published names.
_NAMES = {
    "qwen": _QWEN_NAMES,
    "idefics": _SMOLVLM_NAMES,
    "smolvlm": _SMOLVLM_NAMES,
    "paddle": _PADDLE_NAMES,
}
_CONVOLUTIONS = ("patch_embedding.weight", "patch_embed.proj.weight", "conv1d.weight")
_OFFSET_NORMS = re.compile(r"language_model\.(norm|.*(layernorm|[qk]_norm))\.weight")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], Values]


def quantization(config: Config) -> Config | None:
    """MLX's settings, which the nested config inherits from its wrapper. Other schemes fail."""
    found = None
    for level in (config, config.section("text_config")):
        for key in ("quantization_config", "quantization"):
            if level.has(key):
                found = level.section(key)
                scheme = found.text(found.first_of("quant_method", "mode"), "affine")
                if scheme != "affine" or not found.has("group_size"):
                    name = "an unnamed scheme" if scheme == "affine" else scheme
                    raise _refusal(f"the checkpoint is quantised with {name}")
    return found


def from_mlx(tensors: dict[str, Stored], config: Config) -> dict[str, Stored]:
    settings, kind = quantization(config), config.text("model_type")
    names = next((names for start, names in _NAMES.items() if kind.startswith(start)), {})
    result = {}
    for name, tensor in tensors.items():
        stem, _, part = name.rpartition(".")
        if part in ("scales", "biases") and f"{stem}.weight" in tensors:
            continue
        if part == "weight" and f"{stem}.scales" in tensors:
            tensor = _dequantized(tensors, stem, settings)
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(_CONVOLUTIONS) and tensor.shape[-1] in (1, 3):
            tensor = _channels_first(tensor)
        if kind.startswith("qwen3_5") and _OFFSET_NORMS.search(name):
            tensor = _less_one(tensor)  # MLX stores the 1 + w that the model scales by
        result[name] = tensor
    _fuse_experts(result)
    if names is _PADDLE_NAMES:
        _split_projections(result)
    return result


def _dequantized(tensors: dict[str, Stored], stem: str, settings: Config | None) -> Stored:
    if settings is None:
        raise VlmcError(f"tensor {stem} is quantised, and config.json does not say how")
    if isinstance(settings.values.get(stem), dict):
        settings = settings.section(stem).with_defaults(**settings.values)
    bits, group = settings.size("bits"), settings.size("group_size")
    mode = settings.text("mode", "affine")
    if mode != "affine" or bits not in (4, 8) or f"{stem}.biases" not in tensors:
        raise _refusal(f"tensor {stem} is quantised with MLX's {bits}-bit {mode} scheme")
    words, scales, biases = (tensors[f"{stem}.{part}"] for part in ("weight", "scales", "biases"))
    shape = (*scales.shape[:-1], scales.shape[-1] * group)
    packed = (*shape[:-1], shape[-1] * bits // 32)
    if (words.dtype, words.shape, biases.shape) != ("U32", packed, scales.shape):
        raise VlmcError(f"tensor {stem} does not hold {bits}-bit values in groups of {group}")

    def load() -> Values:
        levels = words.load().view(np.uint8)
        if bits == 4:
            levels = np.stack([levels & 15, levels >> 4], axis=-1)
        values = levels.reshape(*scales.shape, group).astype(np.float32)
        values *= scales.load().astype(np.float32)[..., None]
        values += biases.load().astype(np.float32)[..., None]
        return values.reshape(shape)

    return Stored(shape, "F32", load)


def _channels_first(tensor: Stored) -> Stored:
    outputs, *window, channels = tensor.shape
    shape = (outputs, channels, *window)
    return Stored(shape, tensor.dtype, lambda: np.moveaxis(tensor.load(), -1, 1))


def _less_one(tensor: Stored) -> Stored:
    return tensor._replace(load=lambda: tensor.load().astype(np.float32) - 1)


def _fuse_experts(tensors: dict[str, Stored]) -> None:
    def fused(gate: Stored, up: Stored) -> Stored:
        shape = (gate.shape[0], gate.shape[1] + up.shape[1], *gate.shape[2:])
        return Stored(shape, gate.dtype, lambda: join([gate.load(), up.load()], axis=1))

    for name in list(tensors):
        stem = name.removesuffix("switch_mlp.gate_proj.weight")
        if stem != name and (other := f"{stem}switch_mlp.up_proj.weight") in tensors:
            tensors[f"{stem}experts.gate_up_proj"] = fused(tensors.pop(name), tensors.pop(other))


def _split_projections(tensors: dict[str, Stored]) -> None:
    def third(tensor: Stored, which: int) -> Stored:
        shape = (tensor.shape[0] // 3, *tensor.shape[1:])
        return Stored(shape, tensor.dtype, lambda: np.split(tensor.load(), 3)[which])

    for name in [name for name in tensors if ".self_attn.qkv." in name]:
        tensor = tensors.pop(name)
        for which, part in enumerate("qkv"):
            tensors[name.replace(".qkv.", f".{part}_proj.")] = third(tensor, which)


def _refusal(what: str) -> VlmcError:
    return VlmcError(f"{what}; vlmc reads floats and MLX affine 4- and 8-bit weights")
