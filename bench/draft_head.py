"""Decoding with a draft head, on checkpoints that are built for it to be right at a chosen rate.

Their layers do all of their work and add almost nothing. So the next token follows from the last
token's embedding: the decoder reads its first half, and the head reads its second, which is a copy
of the first for only some tokens.
"""

import json
from functools import partial

import ml_dtypes
import numpy as np

import models
from contenders import Vlmc, contender
from support.checkpoints import write_checkpoint
from support.real_sizes import REAL_SIZES
from table import in_turn, medians
from vlmc_compiler.pipeline import compile_model

SPEC = REAL_SIZES["qwen3.5"].changed(
    tie_word_embeddings=False, text_config={"mtp_num_hidden_layers": 1}
)
ANSWER = range(1_000, 32_000)  # the tokens that it writes, in one long cycle
TOKENS, ROUNDS = 128, 5


def write(folder, right):
    write_checkpoint(folder, SPEC)
    tensors, rng = _mapped(folder / "model.safetensors"), np.random.default_rng(0)
    for name, values in tensors.items():
        if "visual" not in name and name.endswith(
            ("o_proj.weight", "out_proj.weight", "down_proj.weight")
        ):
            values *= 1e-3
    table, head = tensors["model.language_model.embed_tokens.weight"], tensors["lm_head.weight"]
    half, cycle = table.shape[1] // 2, rng.permutation(ANSWER)
    head[:] = 0
    head[np.roll(cycle, -1), :half] = table[cycle, :half]
    is_known = rng.random(len(table)) < right
    table[is_known, half:] = table[is_known, :half]
    tensors["mtp.fc.weight"][:] = (
        np.eye(2 * half, 4 * half, half) * (np.arange(2 * half) < half)[:, None]
    )


def _mapped(path):
    data = np.memmap(path, np.uint8, "r+")
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(bytes(data[8:start])), data[start:]
    return {
        name: body[slice(*entry["data_offsets"])].view(ml_dtypes.bfloat16).reshape(entry["shape"])
        for name, entry in header.items()
    }


def measure(table):
    for right, target in ((0.75, 1.4), (0.0, 0.97)):
        folder = models.once(models.HOME / f"head-{right}", partial(write, right=right))
        artifact = compile_model(str(folder), models.HOME / "head-q8", module_cache=models.MODULES)
        with contender(Vlmc, artifact, True) as drafting, contender(Vlmc, artifact) as plain:
            calls = {"on": drafting, "off": plain}
            runs = in_turn(
                ROUNDS, **{n: partial(c, "guessing", 32, TOKENS) for n, c in calls.items()}
            )
        assert runs["on"][0].token_ids == runs["off"][0].token_ids, "drafting changed the answer"
        drafted, accepted = (
            sum(getattr(run.speculation, name) for run in runs["on"])
            for name in ("mtp_drafted", "mtp_accepted")
        )
        rates = medians(
            {n: [run.timings for run in own] for n, own in runs.items()}, "decode_tok_s"
        )
        work = (
            f"Qwen3.5-0.8B, a head that is right at {right:.0%}: {accepted} of {drafted} accepted"
        )
        figures = f"{rates['on']:.1f} tok/s", f"without it {rates['off']:.1f} tok/s"
        table.row(work, *figures, rates["on"] / rates["off"], target)
