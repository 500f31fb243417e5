"""Qwen3.5 and its mixture of experts: Qwen3-VL's tower, and DeltaNet between attention layers."""

from dataclasses import replace

import numpy as np

from vlmc_graphs.batch import DeltaHeads, Heads
from vlmc_graphs.families import qwen3_vl
from vlmc_graphs.layers import DeltaNet, Mixer, MixtureOfExperts
from vlmc_graphs.model import VisionLanguageModel
from vlmc_graphs.readers.common import activation, gated_mlp
from vlmc_graphs.readers.source import Source
from vlmc_graphs.readers.tensors import Tensors
from vlmc_graphs.readers.text import TextReader
from vlmc_graphs.weights import Linear, Matrix, Norm, Values, Weight, fuse, join, stack_rows

_TEXT_DEFAULTS = {"rms_norm_eps": 1e-6, "head_dim": 256, "partial_rotary_factor": 0.25}


def read(source: Source) -> VisionLanguageModel:
    return _read(source, _Hybrid)


def read_moe(source: Source) -> VisionLanguageModel:
    return _read(source, _HybridExperts)


def _read(source: Source, reader: type["_Hybrid"]) -> VisionLanguageModel:
    source.tensors.ignore("mtp.*")  # the multi-token prediction head
    source.config.section("vision_config").require("deepstack_visual_indexes", [])
    text = source.text.with_defaults(**_TEXT_DEFAULTS)
    text.require("attn_output_gate", True)
    text.require("attention_bias", False)
    text.require("mlp_only_layers", [])
    text.require("hidden_act", "silu")
    decoder = reader(text, "interleaved", head_norms=True)
    return qwen3_vl.assemble(source, decoder, [], source.image_token(248056))


class _Hybrid(TextReader):
    def norm(self, tensors: Tensors, name: str, width: int | None = None) -> Norm:
        norm = super().norm(tensors, name, width)
        return replace(norm, scale=norm.scale.map(lambda scale: 1 + scale))

    def mixer(self, layer: Tensors, norm: Norm, depth: int) -> Mixer:
        kinds = ("full_attention", "linear_attention")
        ends_group = (depth + 1) % self.text.size("full_attention_interval", 4) == 0
        usual = "full_attention" if ends_group else "linear_attention"
        if self.layer_type(depth, kinds, usual) == "full_attention":
            return self.attention(layer.under("self_attn"), norm, gated=True)
        return self._delta_net(layer.under("linear_attn"), norm)

    def projections(self, tensors: Tensors, heads: Heads) -> list[Linear]:
        """q_proj holds each head's query and then its gate."""
        both, keys, values = super().projections(tensors, heads)
        rows = np.arange(both.matrix.outputs).reshape(heads.q_heads, 2, heads.head_dim)
        queries, gates = (Linear(both.matrix.take(rows[:, half].ravel())) for half in (0, 1))
        return [queries, keys, values, gates]

    def _delta_net(self, tensors: Tensors, norm: Norm) -> DeltaNet:
        text, width = self.text, self.width
        keys, values = (text.size(f"linear_num_{part}_heads") for part in ("key", "value"))
        k_dim, v_dim = (text.size(f"linear_{part}_head_dim") for part in ("key", "value"))
        if values % keys:
            raise text.error("linear_num_key_heads", f"does not divide the {values} value heads")
        kernel_size = text.size("linear_conv_kernel_dim", 4, least=2)
        channels = 2 * keys * k_dim + values * v_dim
        outputs = {"qkv": channels, "z": values * v_dim, "b": values, "a": values}
        parts = [tensors.linear(f"in_proj_{name}", n, width, False) for name, n in outputs.items()]
        convolution = tensors.weight("conv1d.weight", channels, 1, kernel_size)
        heads = DeltaHeads(
            keys,
            values,
            k_dim,
            v_dim,
            convolution.map(lambda w: w[:, 0].T, kernel_size, channels),
            tensors.weight("A_log", values).map(np.exp),
            tensors.weight("dt_bias", values),
            super().norm(tensors, "norm", v_dim),  # the one norm that does not add 1
        )
        out = tensors.linear("out_proj", width, values * v_dim, False)
        return DeltaNet(norm, fuse(parts, "mixer_in"), heads, out.with_role("mixer_out"))


class _HybridExperts(_Hybrid):
    def feed_forward(self, mlp: Tensors, norm: Norm) -> MixtureOfExperts:
        text, width = self.text, self.width
        count, inner = text.size("num_experts"), text.size("moe_intermediate_size")
        chosen = text.size("num_experts_per_tok")
        if chosen > count:
            raise text.error("num_experts_per_tok", f"exceeds the {count} experts")
        shared_inner, act = text.size("shared_expert_intermediate_size"), activation(text, "silu")
        gates = [
            mlp.linear("gate", count, width, False),
            mlp.linear("shared_expert_gate", 1, width, False),
        ]
        experts = mlp.under("experts")
        if experts.has("0.gate_proj.weight"):
            up = _stack(experts, count, ("gate_proj", "up_proj"), inner, width)
            down = _stack(experts, count, ("down_proj",), width, inner)
        elif experts.has("gate_proj"):  # as MLX and GGUF files have them
            halves = [
                experts.matrix(f"{half}_proj", count, inner, width) for half in ("gate", "up")
            ]
            up = stack_rows(halves, "expert_up", gated=True)
            down = experts.matrix("down_proj", count, width, inner)
        else:
            up = experts.matrix("gate_up_proj", count, 2 * inner, width)
            down = experts.matrix("down_proj", count, width, inner)
        shared = gated_mlp(mlp.under("shared_expert"), norm, shared_inner, act, False)
        return MixtureOfExperts(
            replace(
                shared,
                up=shared.up.with_role("expert_up"),
                down=shared.down.with_role("expert_down"),
            ),
            fuse(gates, "router"),
            chosen,
            replace(up, gated=True, role="expert_up"),
            replace(down, role="expert_down"),
        )


def _stack(tensors: Tensors, count: int, names: tuple[str, ...], rows: int, columns: int) -> Matrix:
    parts: list[Weight] = [
        tensors.weight(f"{expert}.{name}.weight", rows, columns)
        for expert in range(count)
        for name in names
    ]
    shape = (count, len(names) * rows, columns)

    def load() -> Values:
        return join([part.load() for part in parts]).reshape(shape)

    return Matrix(f"{parts[0].name}+", shape, load, depth=tensors.depth)
