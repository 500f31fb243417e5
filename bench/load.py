"""What one client's load does to the others, on real SmolVLM over loopback."""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image

import models
from serving import fresh_image
from support.pictures import encoded, picture
from support.servers import ENDLESS, asks, eventually, serving
from vlmc import Limits
from vlmc.artifact.reader import Artifact

CHAT, MIB, PROBES = "/v1/chat/completions", 1 << 20, 3
_numbers = itertools.count()


def body(*parts, **fields):
    fields = {"messages": [asks(*parts)], "max_tokens": 1} | fields
    return json.dumps(fields, separators=(",", ":")).encode()


def padded(size):
    return body(encoded(picture(16, 16)) + bytes(size * 3 // 4), max_image_tokens=64)


def schema(count):
    properties = {f"p{number}": {"type": "string"} for number in range(count)}
    definition = {"name": "many", "schema": {"type": "object", "properties": properties}}
    return body("Hi", response_format={"type": "json_schema", "json_schema": definition})


def messages(role, count):
    many = [{"role": role, "content": f"Rule {number}."} for number in range(count)]
    return body(messages=[*many, asks("Hi")])


# Each gives a body at a tenth of its size, or at all of it.
SCALED = {
    "20 MiB of empty lists": lambda n: body("Hi", metadata=[[]] * (700_000 * n)),
    "40,000 system messages": lambda n: messages("system", 4_000 * n),
    "40,000 user messages": lambda n: messages("user", 4_000 * n),
    "a million characters": lambda n: body("The Moon. " * 10_000 * n),
    "5,000 optional properties": lambda n: schema(500 * n),
    "a body of 49 MiB": lambda n: padded(49 * MIB * n // 10),
}


def repeating(content, clients=1):
    def load(server, done):
        def client(_):
            while not done.is_set():
                server.request(CHAT, content)

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(client, range(clients)))

    return load


def holding(bodies, declared=None):
    """It reads no answer, and hangs up at the end."""

    def load(server, done):
        with ExitStack() as stack:
            for content in bodies:
                stack.enter_context(server.upload(content, declared))
            done.wait()

    return load


def hanging_up(content, count):
    def load(server, done):
        for _ in range(count):
            server.upload(content).close()

    return load


def long_prompts(server, done):
    while not done.is_set():
        server.chat(f"{next(_numbers)}. " + "The Moon. " * 850, max_tokens=1)


def loads():
    """Each with how many times as long a short request may take beside it."""
    tiny = (picture(16, 16, seed) for seed in itertools.count())
    photo = encoded(Image.open("docs/sample.png").convert("RGB").resize((8000, 6000)), "JPEG")
    unread = body("Go", stream=True, logprobs=True, top_logprobs=20, max_tokens=8000, **ENDLESS)
    yield "a 13-tile image", holding([body(fresh_image(), fresh_image())]), 4
    yield (
        "ten requests of seven images",
        holding([body(*itertools.islice(tiny, 7)) for _ in range(10)]),
        4,
    )
    yield "twenty 49 MiB bodies", repeating(padded(49 * MIB), 20), 10
    yield "a hundred 20 MiB bodies that hang up", hanging_up(padded(20 * MIB), 100), 10
    for name, make in list(SCALED.items())[:-1]:
        yield name, repeating(make(10)), 10
    yield "4,000 optional properties", repeating(schema(4000)), 10
    yield "64 unfinished uploads", holding([b"{"] * 64, declared=MIB), 10
    yield "a stream that nobody reads", holding([unread]), 10
    yield "2,560-token prompts", long_prompts, 10
    yield "twenty 48-megapixel photos", holding([body(*[photo] * 20, max_image_tokens=64)]), 10


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def short_text(server):
    """About 40 tokens in, and 20 out."""
    story = "Write a long story about a lighthouse keeper, her boat, the winter and her {} cats."
    question = f"{next(_numbers)}. " + story.format("seven")
    assert server.chat(question, max_tokens=20).usage.completion_tokens == 20


def one_tile(server):
    server.chat(picture(64, 64, next(_numbers)), max_tokens=1, extra_body={"max_image_tokens": 64})


def beside(server, load, probe):
    """The probe's median seconds, the slowest answer of /health, and the peak memory in MB."""
    process, done = Path(f"/proc/{server.process.pid}"), threading.Event()
    (process / "clear_refs").write_text("5")  # resets the peak

    def watch_health():
        waits = []
        while not done.wait(0.05):
            waits.append(seconds(server.load))
        return max(waits)

    with ThreadPoolExecutor() as pool:
        loading, health = pool.submit(load, server, done), pool.submit(watch_health)
        try:
            taken = []
            for _ in range(PROBES):
                time.sleep(0.7)
                taken.append(seconds(probe))
        finally:
            done.set()
        loading.result()
    eventually(lambda: server.load() == (0, 0))
    peak = int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return median(taken), health.result(), peak / 1e6


def measure(table):
    artifact = models.artifact("smolvlm")
    weights = Artifact(artifact).manifest.files["weights.safetensors"].size
    allowed = (weights + Limits().memory_bytes) / 1e6 + 400  # the rule, without its cache
    with serving(artifact, "--no-speculate", "--log-level", "error") as server:
        short_text(server)
        rows = [(name, load, short_text, most) for name, load, most in loads()]
        rows.insert(
            1, ("a 13-tile image", holding([body(fresh_image(), fresh_image())]), one_tile, 4)
        )
        for name, load, probe, most in rows:
            alone = median(seconds(partial(probe, server)) for _ in range(PROBES))
            taken, health, peak = beside(server, load, partial(probe, server))
            work = f"{'One tile' if probe is one_tile else 'Short text'} beside {name}"
            figures = f"{taken:.2f} s; /health {health:.2f} s; peak {peak:.0f} MB"
            others_hold = health <= 0.25 and peak <= allowed
            table.row(work, figures, f"alone {alone:.2f} s", taken / alone, most, True, others_hold)
        for name, make in SCALED.items():
            small, large = (
                median(seconds(partial(server.request, CHAT, content)) for _ in range(PROBES))
                for content in (make(1), make(10))
            )
            against = f"a tenth of it {small:.2f} s"
            table.row(f"Answer to {name}", f"{large:.2f} s", against, large / small, 10, True)
