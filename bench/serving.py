"""The server's targets, on real SmolVLM over loopback."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from PIL import Image

import models
from support.pictures import encoded
from support.servers import ENDLESS, serving

STORY = "Write a long story about a lighthouse keeper and her {} cats."
_numbers = itertools.count(2)


def fresh_image():
    """No cache has seen it."""
    image = Image.open("docs/sample.png").convert("RGB")
    image.putpixel((next(_numbers), 0), (0, 0, 0))
    return encoded(image)


def first_token(server, image, question):
    start = time.perf_counter()
    reply = server.chat(image, question, max_tokens=1)
    return time.perf_counter() - start, reply


def throughput(server, streams):
    def one(_):
        chunks = server.chat(
            STORY.format(next(_numbers)),
            max_tokens=128,
            stream=True,
            stream_options={"include_usage": True},
        )
        return list(chunks)[-1].usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(one, range(streams))) / (time.perf_counter() - start)


def longest_pause(server):
    """Of a stream that runs from before an image arrives until that image's first token."""
    image, arrivals = fresh_image(), []
    options = {"max_tokens": 8000, "stream": True, "logprobs": True} | ENDLESS
    with ThreadPoolExecutor(1) as pool, server.chat(STORY.format(9), **options) as chunks:
        for _ in itertools.islice(chunks, 5):
            pass
        pending = pool.submit(first_token, server, image, "Describe this image.")
        for _ in chunks:
            arrivals.append(time.perf_counter())
            if pending.done():
                break
        assert pending.done(), "the stream ended too early to show the pause"
    pause = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
    return pause, pending.result()[1].timings["vision_s"]


def measure(table, rounds):
    with serving(models.artifact("smolvlm"), "--no-speculate") as server:
        throughput(server, 1)
        cold, warm = [], []
        for _ in range(rounds):
            image = fresh_image()
            cold.append(first_token(server, image, "Describe this image.")[0])
            warm.append(first_token(server, image, "What does the sign say?")[0])
        rates = [[throughput(server, streams) for streams in (1, 8)] for _ in range(rounds)]
        pauses = [longest_pause(server) for _ in range(rounds)]
    cold, warm = median(cold), median(warm)
    work = "Server: new question, same image"
    table.row(work, f"{warm:.2f} s", f"cold {cold:.2f} s", warm / cold, 0.05, at_most=True)
    one, eight = map(median, zip(*rates, strict=True))
    table.row("Server: 8 streams", f"{eight:.0f} tok/s", f"one {one:.0f} tok/s", eight / one, 3)
    pause, encoding = map(median, zip(*pauses, strict=True))
    work, against = "Server: longest pause beside 13 tiles", f"encoding {encoding:.2f} s"
    table.row(work, f"{pause:.2f} s", against, pause / encoding, 0.05, at_most=True)
