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
FILE_TYPES = {
    "q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
}


def convert(checkpoint, out):
    """SmolVLM whole, or the decoder of LLaVA-Interleave."""
    out.mkdir(parents=True, exist_ok=True)
    config = json.loads((checkpoint / "config.json").read_text())
    weights = load_file(checkpoint / "model.safetensors")
    write_text(checkpoint, config["text_config"], weights, out / "f16.gguf")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    for name, kind in FILE_TYPES.items():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = kind
        paths = bytes(out / "f16.gguf"), bytes(out / f"{name}.gguf")
        assert llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings)) == 0
    if config["model_type"] == "idefics3":
        write_tower(checkpoint, config, weights, out / "tower.gguf")


def add(writer, name, value):
    is_matrix = value.ndim == 2 and "position_embd" not in name
    writer.add_tensor(
        name, value.astype(np.float32).astype(np.float16 if is_matrix else np.float32)
    )


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_text(checkpoint, text, weights, path):
    is_llama = text["model_type"] == "llama"
    head_size = text["hidden_size"] // text["num_attention_heads"]
    writer = gguf.GGUFWriter(path, text["model_type"])
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(text.get("rms_norm_eps", 1e-6))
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
        writer.add_chat_template(template)


def write_tower(checkpoint, config, weights, path):
    vision = config["vision_config"]
    images = json.loads((checkpoint / "preprocessor_config.json").read_text())
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "idefics3")
    for key, number in {
        "projection_dim": config["text_config"]["hidden_size"],
        "image_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "embedding_length": vision["hidden_size"],
        "feed_forward_length": vision["intermediate_size"],
        "block_count": vision["num_hidden_layers"],
        "attention.head_count": vision["num_attention_heads"],
        "projector.scale_factor": config["scale_factor"],
        "preproc_image_size": images["size"]["longest_edge"],
    }.items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", vision["layer_norm_eps"])
    writer.add_array("clip.vision.image_mean", images["image_mean"])
    writer.add_array("clip.vision.image_std", images["image_std"])

    tower = "model.vision_model"
    add(writer, "mm.model.fc.weight", weights["model.connector.modality_projection.proj.weight"])
    add(writer, "v.position_embd.weight", weights[f"{tower}.embeddings.position_embedding.weight"])
    for part in ("weight", "bias"):
        add(writer, f"v.patch_embd.{part}", weights[f"{tower}.embeddings.patch_embedding.{part}"])
        add(writer, f"v.post_ln.{part}", weights[f"{tower}.post_layernorm.{part}"])
        for layer in range(vision["num_hidden_layers"]):
            for theirs, ours in VISION_BLOCK.items():
                value = weights[f"{tower}.encoder.layers.{layer}.{theirs}.{part}"]
                add(writer, f"v.blk.{layer}.{ours}.{part}", value)
    finish(writer)
