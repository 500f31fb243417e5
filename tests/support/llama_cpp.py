"""Has llama.cpp's own converters write GGUF files. `make` unpacks its source for that."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

SOURCE = Path(sys.prefix, "llama.cpp")
NEEDS_CONVERTER = pytest.mark.skipif(not SOURCE.exists(), reason="run `make .venv/llama.cpp`")
NEEDS_PROGRAMS = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="no llama.cpp")
_CONVERT = "convert_hf_to_gguf.py"
_CONVERT_LLAVA = "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"


def convert(*jobs):
    """Each job is a list of commands, from `conversion`."""
    commands = [[word and str(word) for word in command] for job in jobs for command in job]
    script = Path(__file__).with_name("run_converter.py")
    done = subprocess.run(
        [sys.executable, script, SOURCE, json.dumps(commands)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def conversion(checkpoint, out, kind, *flags, words="qwen2"):
    """Writes `out`/model-KIND.gguf and its mmproj. `words` is None for a real tokenizer."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

    config, staged = AutoConfig.from_pretrained(checkpoint), out / "source"
    staged.mkdir(parents=True)
    for path in checkpoint.iterdir():
        if path.name not in ("config.json", "preprocessor_config.json"):
            (staged / path.name).symlink_to(path.resolve())
    text = [words, _CONVERT, staged, "--outtype", kind, "--outfile", out / f"model-{kind}.gguf"]
    if config.model_type.startswith("llava"):
        return [[*text, *flags], _take_llava_apart(checkpoint, staged, out)]
    config.architectures = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__]
    if config.text_config.model_type == "llama":
        config.text_config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(staged)
    (staged / "preprocessor_config.json").write_text(_image_settings(checkpoint))
    has_head = config.model_type != "minicpmv4_6" and getattr(
        config.text_config, "mtp_num_hidden_layers", 0
    )
    if config.text_config.model_type.startswith("qwen3_5") and not has_head:
        flags = "--no-mtp", *flags
    return [[*text, *flags], [*text[:-1], out / f"mmproj-model-{kind}.gguf", "--mmproj"]]


def _image_settings(checkpoint):
    """With the defaults spelled out, as published files have them."""
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(checkpoint, backend="pil").to_json_string()


def _take_llava_apart(checkpoint, staged, out):
    """Into the three parts that llama.cpp's instructions for LLaVA start from."""
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    whole = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    config, inner, tower = whole.config, whole.model, out / "tower"
    for path in staged.glob("model*.safetensors*"):
        path.unlink()
    decoder = AutoModelForCausalLM.from_config(config.text_config, dtype=torch.float32)
    decoder.model, decoder.lm_head = inner.language_model, whole.lm_head
    decoder.save_pretrained(staged)

    vision = inner.vision_tower
    is_siglip = vision.config.model_type == "siglip_vision_model"
    vision.config.projection_dim = config.text_config.hidden_size
    if is_siglip:
        vision.config.vision_feature_layer = config.vision_feature_layer
    projector = {
        f"model.mm_projector.{2 * number}.{part}": values
        for number, layer in enumerate(("linear_1", "linear_2"))
        for part, values in getattr(inner.multi_modal_projector, layer).state_dict().items()
    }
    if hasattr(inner, "image_newline"):
        projector["model.image_newline"] = inner.image_newline.data
        vision.config.image_grid_pinpoints = config.image_grid_pinpoints
    vision.save_pretrained(tower)
    torch.save(projector, tower / "projector")
    colours = json.loads(_image_settings(checkpoint))
    return [
        *(None, _CONVERT_LLAVA, "-m", tower, "--llava-projector", tower / "projector", "-o", out),
        *("--image-mean", *colours["image_mean"], "--image-std", *colours["image_std"]),
        "--clip-model-is-vision",
        *["--clip-model-is-siglip"] * is_siglip,
    ]


def rewrite(source, target, keys=None, tensors=lambda *tensor: [tensor]):
    """A changed copy. A key set to None goes, and `tensors` gives what replaces each tensor."""
    reader, keys = gguf.GGUFReader(source), dict(keys or {})
    architecture = keys.pop(
        "general.architecture", reader.fields["general.architecture"].contents()
    )
    writer = gguf.GGUFWriter(target, architecture)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture" and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        for name, data, kind in tensors(tensor.name, tensor.data, tensor.tensor_type):
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def unmerged(source, target):
    """Qwen3.5's older layout, which builds of llama.cpp from before the merged one read."""
    values = gguf.GGUFReader(source).get_field("qwen35.ssm.inner_size")

    def change(name, data, kind):
        if "attn_qkv_gate" in name:
            parts, cut = ("attn_qkv", "attn_gate"), -values.contents()
        elif "ssm_beta_alpha" in name:
            parts, cut = ("ssm_beta", "ssm_alpha"), len(data) // 2
        else:
            return [(name, data, kind)]
        names = [f"blk.{name.split('.')[1]}.{part}.weight" for part in parts]
        return [(names[0], data[:cut], kind), (names[1], data[cut:], kind)]

    return rewrite(source, target, tensors=change)


def quantize(source, target, kind, *flags):
    subprocess.run(
        ["llama-quantize", *flags, source, target, kind], check=True, capture_output=True
    )
    return target


def pair(folder):
    """The text file and the mmproj in a folder that `conversion` wrote."""
    return min(folder.glob("model-*.gguf")), min(folder.glob("mmproj-*.gguf"))
