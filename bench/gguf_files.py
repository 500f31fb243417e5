"""Writes checkpoints as the GGUF files that llama.cpp reads."""

import ctypes
import json
import logging

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

TEXT_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
VISION_BLOCK = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
QWEN_BLOCK = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in TEXT_BLOCK.items()} | {
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}
QWEN_VISION_BLOCK = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
FILE_TYPES = {
    "q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def convert(checkpoint, out):
    """SmolVLM, Interleave or Qwen3.5. llama.cpp's own converter refuses made-up tokenizers."""
    out.mkdir(parents=True, exist_ok=True)
    config = json.loads((checkpoint / "config.json").read_text())
    weights = load_file(checkpoint / "model.safetensors")
    write_decoder, write_tower = {
        "idefics3": (write_text, write_smolvlm_tower),
        "llava": (write_text, write_llava_tower),
        "qwen3_5": (write_qwen35_text, write_qwen_tower),
    }[config["model_type"]]
    write_decoder(checkpoint, config["text_config"], weights, out / "f16.gguf")
    write_tower(checkpoint, config, weights, out / "tower.gguf")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    for name, kind in FILE_TYPES.items():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = kind
        paths = bytes(out / "f16.gguf"), bytes(out / f"{name}.gguf")
        assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)) == 0


def add(writer, name, value):
    is_matrix = value.ndim == 2 and "position_embd" not in name and "conv1d" not in name
    writer.add_tensor(
        name, value.astype(np.float32).astype(np.float16 if is_matrix else np.float32)
    )


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def text_writer(path, architecture, text):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(text.get("rms_norm_eps", 1e-6))
    return writer


def write_text(checkpoint, text, weights, path):
    is_llama = text["model_type"] == "llama"
    head_size = text["hidden_size"] // text["num_attention_heads"]
    writer = text_writer(path, text["model_type"], text)
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    add_tokenizer(writer, checkpoint, text["vocab_size"], is_llama)

    body = "model.text_model" if is_llama else "language_model.model"
    add(writer, "token_embd.weight", weights[f"{body}.embed_tokens.weight"])
    add(writer, "output_norm.weight", weights[f"{body}.norm.weight"])
    if "lm_head.weight" in weights:
        add(writer, "output.weight", weights["lm_head.weight"])
    for layer in range(text["num_hidden_layers"]):
        for theirs, ours in TEXT_BLOCK.items():
            for part in ("weight", "bias"):
                if (value := weights.get(f"{body}.layers.{layer}.{theirs}.{part}")) is None:
                    continue
                if is_llama and ours in ("attn_q", "attn_k"):  # it rotates adjacent pairs
                    halves = value.reshape(-1, 2, head_size // 2, value.shape[1])
                    value = halves.swapaxes(1, 2).reshape(value.shape)
                add(writer, f"blk.{layer}.{ours}.{part}", value)
    finish(writer)


def write_qwen35_text(checkpoint, text, weights, path):
    """For equal numbers of key and value heads, which need no reordering."""
    writer, rope = text_writer(path, "qwen35", text), text["rope_parameters"]
    writer.add_key_length(text["head_dim"])
    writer.add_value_length(text["head_dim"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(text["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(text["linear_key_head_dim"])
    writer.add_ssm_group_count(text["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(text["linear_num_value_heads"])
    writer.add_ssm_inner_size(text["linear_num_value_heads"] * text["linear_value_head_dim"])
    writer.add_uint32("qwen35.full_attention_interval", 4)
    add_tokenizer(writer, checkpoint, text["vocab_size"], False)

    body = "model.language_model"
    add(writer, "token_embd.weight", weights[f"{body}.embed_tokens.weight"])
    add(writer, "output_norm.weight", weights[f"{body}.norm.weight"].astype(np.float32) + 1)
    for layer in range(text["num_hidden_layers"]):
        for theirs, ours in QWEN_BLOCK.items():
            if (value := weights.get(f"{body}.layers.{layer}.{theirs}")) is None:
                continue
            value = value.astype(np.float32).squeeze()
            if ours == "ssm_a":
                value = -np.exp(value)
            elif "norm" in ours and ours != "ssm_norm.weight":
                value = value + 1
            add(writer, f"blk.{layer}.{ours}", value)
    finish(writer)


def add_tokenizer(writer, checkpoint, size, is_smolvlm):
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    by_id = {number: token for token, number in (tokenizer["model"]["vocab"] | special).items()}
    tokens = [by_id.get(number, f"[spare{number}]") for number in range(size)]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if is_smolvlm else "qwen2")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(special["<|im_start|>"])
    writer.add_eos_token_id(special["<end_of_utterance>" if is_smolvlm else "<|im_end|>"])
    writer.add_add_bos_token(False)
    if is_smolvlm:
        template = json.loads((checkpoint / "chat_template.json").read_text())["chat_template"]
    else:
        template = (checkpoint / "chat_template.jinja").read_text()
    writer.add_chat_template(template)


def tower_writer(path, projector, config, **settings):
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", projector)
    shared = {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": vision.get("image_size"),
        "patch_size": vision.get("patch_size"),
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision.get("num_hidden_layers") or vision["depth"],
        "attention.head_count": vision.get("num_attention_heads") or vision["num_heads"],
    }
    for key, number in (shared | settings).items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.add_float32(
        "clip.vision.attention.layer_norm_epsilon", vision.get("layer_norm_eps", 1e-6)
    )
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    return writer


def add_layers(writer, weights, names):
    """`names` maps the checkpoint's layers, which have a weight and a bias, to llama.cpp's."""
    for theirs, ours in names.items():
        for part in ("weight", "bias"):
            add(writer, f"{ours}.{part}", weights[f"{theirs}.{part}"])


def add_siglip(writer, weights, tower, depth):
    add(writer, "v.position_embd.weight", weights[f"{tower}.embeddings.position_embedding.weight"])
    add_layers(writer, weights, {f"{tower}.embeddings.patch_embedding": "v.patch_embd"})
    for layer in range(depth):
        names = {
            f"{tower}.encoder.layers.{layer}.{t}": f"v.blk.{layer}.{o}"
            for t, o in VISION_BLOCK.items()
        }
        add_layers(writer, weights, names)


def write_smolvlm_tower(checkpoint, config, weights, path):
    images = json.loads((checkpoint / "preprocessor_config.json").read_text())
    settings = {
        "projector.scale_factor": config["scale_factor"],
        "preproc_image_size": images["size"]["longest_edge"],
    }
    writer = tower_writer(path, "idefics3", config, **settings)
    add_siglip(writer, weights, "model.vision_model", config["vision_config"]["num_hidden_layers"])
    add_layers(writer, weights, {"model.vision_model.post_layernorm": "v.post_ln"})
    add(writer, "mm.model.fc.weight", weights["model.connector.modality_projection.proj.weight"])
    finish(writer)


def write_llava_tower(checkpoint, config, weights, path):
    writer, depth = tower_writer(path, "mlp", config), config["vision_config"]["num_hidden_layers"]
    writer.add_array("clip.vision.feature_layer", [depth])
    add_siglip(writer, weights, "vision_tower.vision_model", depth)
    add_layers(
        writer,
        weights,
        {f"multi_modal_projector.linear_{i}": f"mm.{n}" for i, n in ((1, 0), (2, 2))},
    )
    finish(writer)


def write_qwen_tower(checkpoint, config, weights, path):
    writer = tower_writer(
        path, "qwen3vl_merger", config, image_size=768, patch_size=16, spatial_merge_size=2
    )
    tower, depth = "model.visual", config["vision_config"]["depth"]
    writer.add_array("clip.vision.is_deepstack_layers", [False] * depth)
    frames = weights[f"{tower}.patch_embed.proj.weight"]
    add(writer, "v.patch_embd.weight", frames[:, :, 0])
    add(writer, "v.patch_embd.weight.1", frames[:, :, 1])
    add(writer, "v.patch_embd.bias", weights[f"{tower}.patch_embed.proj.bias"])
    add(writer, "v.position_embd.weight", weights[f"{tower}.pos_embed.weight"])
    names = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for layer in range(depth):
        names |= {f"blocks.{layer}.{t}": f"v.blk.{layer}.{o}" for t, o in QWEN_VISION_BLOCK.items()}
    add_layers(writer, weights, {f"{tower}.{theirs}": ours for theirs, ours in names.items()})
    finish(writer)
