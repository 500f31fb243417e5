"""Has llama.cpp's converter and quantiser write the GGUF files that it is timed on."""

import ctypes
import json
import logging

import llama_cpp

from support.llama_cpp import conversion, convert, pair

FILE_TYPES = {
    "q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
    "q4_k_m": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M,
}
_MADE_UP_TOKENIZERS = {"llava": "qwen2", "qwen3_5": "qwen35"}


def write(checkpoint, out):
    family = json.loads((checkpoint / "config.json").read_text())["model_type"]
    convert(conversion(checkpoint, out, "f16", words=_MADE_UP_TOKENIZERS.get(family)))
    for written, name in zip(pair(out), ("f16", "tower"), strict=True):
        written.rename(out / f"{name}.gguf")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    for name, kind in FILE_TYPES.items():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = kind
        paths = bytes(out / "f16.gguf"), bytes(out / f"{name}.gguf")
        assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)) == 0
