"""Joins a text file and its mmproj into the checkpoint that they were converted from."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from vlmc.errors import VlmcError, first_line
from vlmc_sources.gguf import names, towers
from vlmc_sources.gguf.decoder import decoder_config, decoder_tensors
from vlmc_sources.gguf.file import GgufFile, open_gguf
from vlmc_sources.gguf.template import VICUNA, taking_images
from vlmc_sources.gguf.tensor import Tensor
from vlmc_sources.gguf.tokenizer import build_tokenizer
from vlmc_sources.locate import GgufPair

_NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token"}
# A file names one or two end tokens, and llama.cpp knows the others by their text.
_END_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|end_of_text|>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
)
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class GgufModel:
    files: dict[str, str]  # the checkpoint's settings files, by name
    tensors: dict[str, Tensor]
    notices: list[str]

    def write_settings(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_text(text, "utf-8")


def read_gguf(pair: GgufPair) -> GgufModel:
    mmproj = open_gguf(pair.mmproj) if pair.mmproj else None  # first, since it is quicker
    text = open_gguf(pair.text)
    _require_language_model(text)
    if mmproj is None:
        raise _missing_mmproj(text)
    try:
        _require_match(text, mmproj)
        return _join(text, mmproj)
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        files, cause = f"{text.path} and {mmproj.path}", first_line(error)
        raise VlmcError(f"the keys and tensors of {files} do not fit ({cause})") from None


def _require_language_model(file: GgufFile) -> None:
    if file.architecture == "clip":
        raise VlmcError(f"{file.path} is an mmproj; name the language model, and this as --mmproj")
    if file.get("general.type", "model") != "model":
        raise VlmcError(f"{file.path} holds an {file.get('general.type')}, and not a model")
    names.require_supported(file.architecture, str(file.path))
    if any(key.startswith("prism.hadamard.") for key in file.keys):
        raise VlmcError(f"{file.path} has rotated weights, which vlmc cannot read")
    if any(name.startswith("v.") for name in file.tensors):
        raise VlmcError(f"{file.path} has Ollama's own layout; get llama.cpp's pair of files")


def _missing_mmproj(text: GgufFile) -> VlmcError:
    beside = sorted(path for path in text.path.parent.iterdir() if names.is_mmproj(path.name))
    if beside:
        advice = f"add --mmproj {beside[0]}, if that is its own"
    else:
        advice = "add --mmproj with the file published beside it. vlmc runs no text-only model"
    return VlmcError(f"{text.path} has only a language model, and no vision tower; {advice}")


def _require_match(text: GgufFile, mmproj: GgufFile) -> None:
    if mmproj.architecture != "clip" or not mmproj.get("clip.has_vision_encoder", True):
        raise VlmcError(f"{mmproj.path} has no vision tower; give --mmproj the model's mmproj file")
    if (kind := towers.projector_type(mmproj)) not in towers.PROJECTORS:
        known = ", ".join(towers.PROJECTORS)
        raise VlmcError(f"{mmproj.path} has a {kind:.40} projector; vlmc reads {known}")
    widths = towers.output_width(mmproj), text.setting("embedding_length")
    deepstacks = len(towers.deepstack_layers(mmproj)), text.setting("n_deepstack_layers", 0)
    if text.architecture not in towers.PROJECTORS[kind][1]:
        reason = f"its projector is {kind}, and the model is {text.architecture}"
    elif widths[0] != widths[1]:
        reason = "it gives rows of {}, and the model takes {}".format(*widths)
    elif deepstacks[0] != deepstacks[1]:
        reason = "it has {} DeepStack layers, and the model takes {}".format(*deepstacks)
    else:
        return
    raise VlmcError(
        f"{mmproj.path} does not match {text.path}: {reason}; get the mmproj published with it"
    )


def _join(text: GgufFile, mmproj: GgufFile) -> GgufModel:
    read_tower, _ = towers.PROJECTORS[towers.projector_type(mmproj)]
    tower, decoder = read_tower(mmproj, text.architecture), decoder_config(text)
    image_token, is_llava = tower.image_markup[1], towers.projector_type(mmproj) == "mlp"
    tokenizer = build_tokenizer(text, image_token if is_llava else None)
    if tokenizer.token_to_id(image_token) is None:
        raise VlmcError(f"{text.path} has no {image_token} token, so it is a text-only model")
    named = {
        name: token
        for key, name in _NAMED_TOKENS.items()
        if (number := text.get(f"tokenizer.ggml.{key}_token_id", None)) is not None
        and (token := tokenizer.id_to_token(number)) not in (None, image_token)
    }
    notices = []
    template = text.get("tokenizer.chat_template", None if is_llava else "")
    if template is None:
        template = VICUNA
        notices.append(f"{text.path.name} has no chat template, so it gets LLaVA-1.5's")
    if not template:
        raise VlmcError(f"{text.path} has no chat template; convert the model again")

    ids = {key: tokenizer.token_to_id(token) for key, token in _QWEN_TOKENS.items()}
    ids["image_token_index" if is_llava else "image_token_id"] = tokenizer.token_to_id(image_token)
    if text.architecture == "gemma4":
        ids |= {
            f"{kind}_token_id": tokenizer.token_to_id(f"<|{kind}|>") for kind in ("audio", "video")
        }
    if tower.config["model_type"] == "minicpmv4_6":  # its positions have one axis
        del decoder["rope_parameters"]["mrope_section"]
    config = tower.config | {key: number for key, number in ids.items() if number is not None}
    config |= {"text_config": decoder, "tie_word_embeddings": decoder["tie_word_embeddings"]}
    settings = {
        "config.json": config,
        "preprocessor_config.json": tower.preprocessor,
        "processor_config.json": tower.processor,
        "tokenizer_config.json": named
        | {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": tower.marks},
        "generation_config.json": _generation(text, tokenizer),
    }
    files = {name: json.dumps(values) for name, values in settings.items()}
    files["tokenizer.json"] = tokenizer.to_str()
    files["chat_template.jinja"] = taking_images(template, named, tower.image_markup)
    return GgufModel(files, decoder_tensors(text, decoder, tower.body) | tower.tensors, notices)


def _generation(text: GgufFile, tokenizer: Tokenizer) -> dict[str, Any]:
    ends = [text.get(f"tokenizer.ggml.{key}_token_id", None) for key in ("eos", "eot", "eom")]
    ends += map(tokenizer.token_to_id, _END_TOKENS)
    sampling = {
        name: value
        for key, name in _SAMPLING.items()
        if (value := text.get(f"general.sampling.{key}", None)) is not None
    }
    stops = sorted({number for number in ends if number is not None})
    return sampling | {"do_sample": "temperature" in sampling, "eos_token_id": stops}
