"""`vlmc batch` against a loop over the Python API, and its memory over many inputs."""

import json
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median

from PIL import Image

import models
from support.checkpoints import write_checkpoint
from support.commands import VLMC
from support.pictures import picture
from support.specs import SPECS
from table import in_turn
from vlmc_compiler.pipeline import compile_model

PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
PROMPT, TOKENS, ROUNDS = "Describe this image in detail.", 100, 1
LOOP = f"""
import json, pathlib, sys, vlmc
with vlmc.load(sys.argv[1]) as model:
    for photo in sorted(pathlib.Path(sys.argv[2]).iterdir()):
        options = dict(images=[photo], max_tokens={TOKENS}, max_image_tokens=64)
        result = model.generate({PROMPT!r}, **options)
        print(json.dumps({{"token_ids": result.token_ids}}))
"""


def write_photos(folder):
    """Each is cut differently, so that no cache helps."""
    folder.mkdir(parents=True)
    for number in range(64):
        photo = Image.open(files("skimage") / "data" / PHOTOS[number % len(PHOTOS)]).convert("RGB")
        photo.crop((number, number // 2, *photo.size)).save(folder / f"{number:02}.jpg")


def run_batch(artifact, folder, *flags):
    """Its rows, and its peak memory in MB."""
    (output := models.HOME / "batch.jsonl").unlink(missing_ok=True)
    command = [VLMC, "batch", artifact, "--input", folder, "-o", output, *map(str, flags)]
    peak = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        # Not `ru_maxrss`, which starts at what this process held when it forked.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.1)
    assert process.returncode == 0
    return output.read_text(), peak / 1e3


def throughput(table):
    artifact, photos = models.artifact("smolvlm"), models.once(models.HOME / "photos", write_photos)
    flags = "--prompt", PROMPT, "--max-tokens", TOKENS, "--max-image-tokens", 64

    def timed(run):
        start, rows = time.perf_counter(), run()
        return time.perf_counter() - start, [json.loads(r)["token_ids"] for r in rows.splitlines()]

    loop = partial(subprocess.check_output, [sys.executable, "-c", LOOP, artifact, photos])
    runs = in_turn(
        ROUNDS,
        batch=partial(timed, lambda: run_batch(artifact, photos, *flags)[0]),
        loop=partial(timed, loop),
    )
    answers = runs["batch"][0][1]
    assert answers == runs["loop"][0][1], "batching changed the answers"
    ours, theirs = (median(seconds for seconds, _ in runs[name]) for name in ("batch", "loop"))
    work = f"SmolVLM batch: 64 photos, {sum(map(len, answers)) / 64:.0f} tokens an answer"
    table.row(work, f"{ours:.0f} s", f"a Python loop {theirs:.0f} s", theirs / ours, 1.3)


def memory(table):
    """On a tiny model, so that 10,000 inputs take minutes and a leak is not hidden by weights."""
    checkpoint = write_checkpoint(models.HOME / "tiny", SPECS["llava"])
    artifact = compile_model(str(checkpoint), models.HOME / "tiny-q8", module_cache=models.MODULES)
    (folder := models.HOME / "many").mkdir(exist_ok=True)
    peaks = {}
    for count in (1_000, 10_000):
        for number in range(count):
            image = picture(64, 48)
            image.putpixel((0, 0), (number % 256, number // 256, 0))
            image.save(folder / f"{number}.png")
        rows, peaks[count] = run_batch(artifact, folder, "--max-tokens", 4)
        assert len(rows.split("\n")) == count + 1
    shutil.rmtree(folder)
    figures = f"{peaks[10_000]:.0f} MB", f"vlmc at 1,000: {peaks[1_000]:.0f} MB"
    table.row(
        "Batch: peak memory at 10,000 inputs", *figures, peaks[10_000] / peaks[1_000], 1.1, True
    )
