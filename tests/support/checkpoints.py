"""Writes checkpoints with random weights. Names and shapes come from transformers, not from us."""

import json
import zlib
from math import prod

import ml_dtypes
import numpy as np

from support import tokenizers

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_CHUNK = 1 << 24


def write_checkpoint(folder, spec, shards=1):
    write_settings(folder, spec)
    write_tensors(folder, tensor_list(folder, spec.renames, spec.dtype), shards)
    return folder


def write_settings(folder, spec):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": spec.config,
        "preprocessor_config.json": spec.preprocessor,
        "processor_config.json": spec.processor,
        "tokenizer_config.json": spec.tokenizer,
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    (folder / "chat_template.jinja").write_text(spec.template)
    write_tokenizer(folder, spec.special)


def write_tokenizer(folder, added, plain=()):
    build = tokenizers.sentencepiece if "<s>" in added else tokenizers.byte_level
    build(added, plain).save(str(folder / "tokenizer.json"))


def tensor_list(folder, renames, dtype):
    """name -> (dtype code, shape) for the folder's config."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)

    def published(name):
        old = next((prefix for prefix in renames if name.startswith(prefix)), "")
        return renames.get(old, "") + name.removeprefix(old)

    # transformers ties PaddleOCR-VL's head whatever the config says, unless one is stored.
    parameters = model.named_parameters(remove_duplicate=config.model_type != "paddleocr_vl")
    return {published(n): (_CODES[dtype], tuple(p.shape)) for n, p in parameters}


def write_tensors(folder, tensors, shards=1, hollow=False, shard_name=None):
    """Streams, so that real sizes fit in memory. `hollow` leaves sparse files of zeros."""
    names, depth = list(tensors), sum(n.endswith("input_layernorm.weight") for n in tensors)
    adds_one = any("linear_attn" in name for name in names)  # Qwen3.5 scales by 1 + weight
    pattern = shard_name or "model-{:05}-of-{:05}.safetensors"
    homes = {n: pattern.format(1 + i * shards // len(names), shards) for i, n in enumerate(names)}
    if shards == 1 and not shard_name:
        homes = dict.fromkeys(names, "model.safetensors")
    else:
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for shard in dict.fromkeys(homes.values()):
        header, offset = {}, 0
        for name in (name for name in names if homes[name] == shard):
            code, shape = tensors[name]
            end = offset + prod(shape) * np.dtype(DTYPES[code]).itemsize
            header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, end]}
            offset = end
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / shard).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in () if hollow else header:
                code, shape = tensors[name]
                for chunk in _random_chunks(name, shape, depth, adds_one):
                    file.write(chunk.astype(DTYPES[code]).tobytes())
            file.truncate(8 + len(text) + offset)


def _random_chunks(name, shape, depth, adds_one):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    centre, spread = _distribution(name, shape, depth, adds_one)
    for start in range(0, prod(shape), _CHUNK):
        uniform = rng.random(min(_CHUNK, prod(shape) - start), np.float32)
        yield (uniform - np.float32(0.5)) * np.float32(spread * 12**0.5) + np.float32(centre)


def _distribution(name, shape, depth, adds_one):
    """Default initialisation hides faults: biases are 0, norms are 1 and attention is flat."""
    if name.endswith("A_log"):
        return -2.0, 1.0
    if len(shape) == 1:
        is_offset = adds_one and "language_model" in name and "linear_attn" not in name
        is_scale = name.endswith("weight") and not is_offset
        return (1.0 if is_scale else 0.0), 0.2
    if "position_embedding" in name or "pos_embed" in name:
        return 0.0, 0.5
    inputs = shape[-1] if "experts" in name else prod(shape[1:])
    gain = 1.0
    if "embed_tokens" in name or "lm_head" in name:
        gain = 1.5
    elif "q_proj" in name and depth <= 4:
        gain = 3.0  # in a deep model, sharp random attention makes rounding errors grow unboundedly
    return 0.0, gain * inputs**-0.5
