"""Runs llama.cpp's converters several times in one process, which brings its own `gguf`.

Arguments: llama.cpp's source folder, and a JSON list of [tokenizer kind, script, *arguments].
"""

import json
import runpy
import sys
from pathlib import Path

import torch
import transformers

source = Path(sys.argv[1])
sys.path[:1] = [str(source / "gguf-py"), str(source)]

from conversion import TextModel  # noqa: E402
from conversion.qwen import Qwen3_5TextModel  # noqa: E402


def nest(kind):
    """The LLaVA script expects the inner `vision_model` that transformers 4 had."""
    load = kind.from_pretrained
    kind.from_pretrained = lambda folder: torch.nn.ModuleDict(
        {"vision_model": load(folder).float()}
    )


nest(transformers.CLIPVisionModel)
nest(transformers.SiglipVisionModel)
recognize = TextModel.get_vocab_base_pre
for words, script, *arguments in json.loads(sys.argv[2]):
    # It knows a tokenizer by a hash of its output, and so has to be told a made-up one's kind.
    TextModel.get_vocab_base_pre = (lambda *_, words=words: words) if words else recognize
    Qwen3_5TextModel.no_mtp = False  # an earlier --no-mtp would last
    sys.argv = [script, *arguments]
    runpy.run_path(str(source / script), run_name="__main__")
