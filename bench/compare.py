"""Times vlmc beside llama.cpp and transformers. `make bench PARTS="smolvlm q4"` runs some parts."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import models
import serving
from contenders import THREADS, LlamaCpp, Transformers, Vlmc, contender
from machine import Machine
from support.commands import VLMC, vlmc
from support.pictures import encoded
from table import Table, in_turn, medians
from vlmc.artifact.reader import Artifact
from vlmc.engine.sampling import log_softmax

SLOW_ROUNDS, FAST_ROUNDS, TOKENS = 3, 9, 64
SAMPLE = Path("docs/sample.png").read_bytes()
QUESTIONS = [
    "Why is the sky blue?",
    "Write a letter to a friend about your holiday.",
    "Give me a recipe for soup.",
    "Describe a city at night.",
    "What are the advantages of trains?",
    "Tell me about elephants.",
]
TRANSFORMERS_START = """
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=torch.float32)
messages = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


def square(side):
    return encoded(Image.open("docs/sample.png").convert("RGB").resize((side, side)))


def llama_variants(stack, name, kind):
    """Flash attention is not always its faster setting."""
    path = models.gguf(name) / f"{kind}.gguf"
    return {
        f"llama.cpp {kind.upper()}{label}": stack.enter_context(contender(LlamaCpp, path, None, on))
        for label, on in (("", True), (", no flash attention", False))
    }


def text_runs(contenders, length, tokens, rounds=FAST_ROUNDS):
    for call in contenders.values():
        call("text", 8, 2)
    return in_turn(rounds, **{n: partial(c, "text", length, tokens) for n, c in contenders.items()})


def image_runs(contenders, image, rounds=SLOW_ROUNDS):
    results = in_turn(rounds, **{n: partial(c, "image", image, 1) for n, c in contenders.items()})
    lengths = [runs[0].prompt_tokens for runs in results.values()]
    assert max(lengths) - min(lengths) <= 2, f"the prompts differ: {lengths}"  # line breaks
    return medians(results, "ttft_s"), lengths[0]


def smolvlm(table):
    folder = models.gguf("smolvlm")
    with ExitStack() as stack:
        ours = {"vlmc": stack.enter_context(contender(Vlmc, models.artifact("smolvlm")))}
        peers = {
            "llama.cpp": contender(LlamaCpp, folder / "q8_0.gguf", folder / "tower.gguf"),
            "transformers": contender(Transformers, models.checkpoint("smolvlm")),
        }
        peers = {name: stack.enter_context(peer) for name, peer in peers.items()}
        seconds, length = image_runs(ours | peers, SAMPLE)
        table.sooner("SmolVLM: first token, 13 tiles", seconds, 2)
        texts = ours | llama_variants(stack, "smolvlm", "q8_0")
        for context in (length, 32):
            rates = medians(text_runs(texts, context, TOKENS), "decode_tok_s")
            table.faster(f"SmolVLM: decode after {context} tokens", rates, 1.3)
        prefill = medians(text_runs(texts, 512, 1, 5), "ttft_s")
        table.faster("SmolVLM: 512-token prefill", {n: 512 / s for n, s in prefill.items()}, 2)


def decoder_bytes(artifact):
    weights = Artifact(artifact).map("weights.safetensors")
    header = json.loads(bytes(weights[8 : 8 + int.from_bytes(weights[:8], "little")]))
    parts = "language_model", "text_model", "lm_head"
    return sum(t["shape"][0] for name, t in header.items() if any(part in name for part in parts))


def step_bytes(artifact, context):
    """The weights and cache that one decode step of a model with a tied head reads."""
    total, language = decoder_bytes(artifact), Artifact(artifact).manifest.language
    for layer in language.layers:
        units = context / language.page_rows if layer.storage == "paged" else 1
        total += units * sum(prod(t.shape) * np.dtype(t.dtype).itemsize for t in layer.tensors)
    return total


def peak_memory(artifact, image):
    """In MB, of the command: a contender's process also holds this script's imports."""
    (path := models.HOME / "image.png").write_bytes(image)
    result = vlmc("bench", artifact, "--image", path, "--runs", 1, "--json")
    return json.loads(result.stdout)["peak_memory_mb"]


def real_size(table, name, label, image, target):
    artifact, machine = models.artifact(name), Machine()
    with ExitStack() as stack:
        ours = stack.enter_context(contender(Vlmc, artifact))
        with contender(Transformers, models.checkpoint(name)) as peer:
            seconds, length = image_runs({"vlmc": ours, "transformers": peer}, image, FAST_ROUNDS)
        table.sooner(f"{label}: first token", seconds, target)
        peak = peak_memory(artifact, image)
        weights = Artifact(artifact).manifest.files["weights.safetensors"].size
        allowed = (weights + step_bytes(artifact, length) - step_bytes(artifact, 0)) / 1e6 + 400
        against = f"weights, cache and 400 MB: {allowed:.0f} MB"
        table.row(f"{label}: peak memory", f"{peak:.0f} MB", against, peak / allowed, 1, True)

        runs = in_turn(FAST_ROUNDS, vlmc=partial(ours, "text", 32, TOKENS), read=machine.bandwidth)
        read = median(runs.pop("read")) / 1e9
        used = medians(runs, "decode_tok_s")["vlmc"] * step_bytes(artifact, 32 + TOKENS / 2) / 1e9
        against = f"bandwidth {read:.1f} GB/s"
        table.row(f"{label}: decode reads", f"{used:.1f} GB/s", against, used / read, 0.8)
        if name == "interleave":
            texts = {"vlmc": ours} | llama_variants(stack, name, "q8_0")
            rates = medians(text_runs(texts, 32, TOKENS, 5), "decode_tok_s")
            table.faster(f"{label}: decode", rates, 1)


def start_up(table):
    def first_output(*command):
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout.read(1)
            return time.perf_counter() - start

    flags = "--prompt", "Hello", "--max-tokens", "1"
    script = sys.executable, "-c", TRANSFORMERS_START, models.checkpoint("smolvlm")
    runs = in_turn(
        5,
        vlmc=partial(first_output, VLMC, "run", models.artifact("smolvlm"), *flags),
        transformers=partial(first_output, *script),
    )
    table.sooner(
        "SmolVLM: process start to first token", {n: median(s) for n, s in runs.items()}, 5
    )


def memory_growth(table):
    """Above the warm process. A stored score matrix would grow a hundredfold."""

    def growth(artifact, *request):
        with contender(Vlmc, artifact) as ours:
            ours("image", square(64), 2, 1)
            before = ours("peak_memory")
            ours(*request)
            return (ours("peak_memory") - before) / 1e6

    qwen = models.artifact("qwen3.5")
    pairs = {
        "context, 800 to 8,000": [growth(qwen, "text", n, 1) for n in (800, 8000)],
        "image tokens, 196 to 1,936": [
            growth(qwen, "image", square(n), 1, 2000) for n in (448, 1408)
        ],
    }
    for work, (small, large) in pairs.items():
        figures = f"{large:.0f} MB", f"{small:.0f} MB"
        table.row(f"Qwen3.5-0.8B: memory added by {work}", *figures, large / small, 10, True)


def q4(table):
    artifact = models.artifact("smolvlm", "q4")
    with ExitStack() as stack:
        texts = {"vlmc": stack.enter_context(contender(Vlmc, artifact))}
        texts |= llama_variants(stack, "smolvlm", "q4_0")
        table.faster(
            "SmolVLM q4: decode", medians(text_runs(texts, 32, TOKENS), "decode_tok_s"), 1.2
        )
        with contender(Transformers, models.checkpoint("smolvlm")) as reference:
            answers = [reference("greedy", question, 80) for question in QUESTIONS]
        expected = log_softmax(np.concatenate([logits for _, _, logits in answers]))
        kl = []
        for call in list(texts.values())[:2]:
            rows = [call("logits", prompt, answer[:-1]) for prompt, answer, _ in answers]
            kl.append((np.exp(expected) * (expected - log_softmax(np.vstack(rows)))).sum(1).mean())
    work = f"SmolVLM q4: mean KL over {len(expected)} tokens"
    table.row(work, f"{kl[0]:.3f}", f"Q4_0 {kl[1]:.3f}", kl[0] / kl[1], 1, True)
    ours = decoder_bytes(artifact) / 1e6
    theirs = (models.gguf("smolvlm") / "q4_0.gguf").stat().st_size / 1e6
    work = "SmolVLM q4: decoder size"
    table.row(work, f"{ours:.0f} MB", f"Q4_0 {theirs:.0f} MB", ours / theirs, 1.1, True)


def speculation(table):
    passage = (
        "The old harbour wall was built in 1842 from granite cut on the island. It shelters "
        "forty fishing boats, a lifeboat station and a small ferry that sails twice a day. Every "
        "winter the storms loosen a few stones, and every spring the town council puts them back."
    )
    works = {
        "repeating a passage": ([f"Repeat this text exactly.\n\n{passage}"], 0, 1),
        "free answers": (QUESTIONS, 0, 0.97),
        "free answers at temperature 1": (QUESTIONS, 1, 0.97),
    }
    artifact = models.artifact("smolvlm")
    with contender(Vlmc, artifact, True) as drafting, contender(Vlmc, artifact) as plain:
        for work, (questions, temperature, target) in works.items():
            calls = {"on": drafting, "off": plain}
            runs = in_turn(
                FAST_ROUNDS,
                **{
                    n: partial(c, "answers", questions, TOKENS, temperature)
                    for n, c in calls.items()
                },
            )
            assert runs["on"][0][0] == runs["off"][0][0], "speculation changed the answers"
            on, off = (median(rate for _, rate in runs[name]) for name in calls)
            figures = f"{on:.0f} tok/s", f"without it {off:.0f} tok/s"
            table.row(f"SmolVLM speculation: {work}", *figures, on / off, target)


PARTS = {
    "smolvlm": smolvlm,
    "interleave": lambda table: real_size(table, "interleave", "Interleave-0.5B", SAMPLE, 1.7),
    "qwen3.5": lambda table: real_size(table, "qwen3.5", "Qwen3.5-0.8B", square(512), 2.2),
    "start": start_up,
    "memory": memory_growth,
    "q4": q4,
    "speculation": speculation,
    "server": lambda table: serving.measure(table, SLOW_ROUNDS),
}


def main():
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"no part is named {min(unknown)}; the parts are {', '.join(PARTS)}")
    machine, table = Machine(), Table()
    peaks = ", ".join(f"{rate / 1e9:.0f} Gop/s {form}" for form, rate in machine.peaks().items())
    print(f"{THREADS} threads: {machine.bandwidth() / 1e9:.1f} GB/s read, {peaks}\n")
    del machine
    table.start()
    for name in sys.argv[1:] or PARTS:
        PARTS[name](table)
    if table.speedups:
        table.chart(models.HOME / "performance.png")


if __name__ == "__main__":
    main()
