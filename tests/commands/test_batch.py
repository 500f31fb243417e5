"""`vlmc batch`, through the installed command."""

import json
import os
import subprocess

import pytest

import vlmc as api
from support.commands import VLMC, read_rows, refusal, vlmc
from support.pictures import document, picture
from support.servers import eventually

pytestmark = pytest.mark.slow


def test_each_image_page_and_line_gets_its_row(zoo, tmp_path):
    (tmp_path / "in" / "deep").mkdir(parents=True)
    odd_name = os.fsdecode(b"in/deep/caf\xe9.PNG")
    picture(90, 60).save(tmp_path / odd_name)
    for name, content in {"b.pdf": document("PDF", 3), "c.tif": document("TIFF", 2)}.items():
        (tmp_path / "in" / name).write_bytes(content)
    for name in ("a.jpg", "notes.txt", ".hidden.jpg", "z.pdf"):
        (tmp_path / "in" / name).write_text("%PDF" if name == "z.pdf" else "junk")
    lines = [{"prompt": "Same?", "images": [odd_name] * 2, "id": 7}, {"prompt": "Hi"}, []]
    (tmp_path / "rows.jsonl").write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    flags = "--input", "in", "rows.jsonl", "in/b.pdf", "--prompt", "What?", "--pages", "2-"
    command = "batch", zoo.artifact("llava"), *flags, "--max-tokens", 6, "-o", "out.jsonl"
    assert "3 of 9 rows failed" in refusal(*command, cwd=tmp_path)

    written = read_rows(tmp_path / "out.jsonl")
    assert [(row["input"], row["page"], row["error"] is None) for row in written] == [
        *(("in/a.jpg", None, False), ("in/b.pdf", 2, True), ("in/b.pdf", 3, True)),
        *(("in/c.tif", 2, True), (odd_name, None, True), ("in/z.pdf", None, False)),
        *(
            ("rows.jsonl:1", None, True),
            ("rows.jsonl:2", None, True),
            ("rows.jsonl:3", None, False),
        ),
    ]
    assert "is a damaged PDF" in written[5]["error"] and written[6]["id"] == 7
    model = api.load(zoo.artifact("llava"))
    for row, prompt, images in ((3, "What?", [picture(200, 120, 1)]), (7, "Hi", [])):
        assert written[row]["text"] == model.generate(prompt, images=images, max_tokens=6).text
    assert "3 of 9 rows failed" in refusal(*command, cwd=tmp_path)
    assert read_rows(tmp_path / "out.jsonl") == written


def test_a_killed_batch_resumes_with_no_row_lost_or_doubled(zoo, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(300):
        picture(40, 30, number).save(tmp_path / "in" / f"{number:03}.png")
    out = tmp_path / "out.jsonl"
    command = ["batch", zoo.artifact("qwen3_5"), "--input", tmp_path / "in", "-o", out]
    command += ["--choice", "Cat", "--choice", "Guinea pig"]
    with subprocess.Popen([VLMC, *command], stderr=subprocess.DEVNULL) as process:
        eventually(lambda: out.exists() and out.read_bytes().count(b"\n") >= 2)
        process.kill()
    kept = out.read_bytes().splitlines(keepends=True)
    assert len(kept) < 300
    out.write_bytes(b"".join(kept)[:-9])
    assert "other settings (prompt)" in refusal(*command, "--prompt", "Other")
    assert "of 300 rows, about" in vlmc(*command).stderr
    assert out.read_bytes().startswith(b"".join(kept[:-1]))
    assert [row["input"][-7:-4] for row in read_rows(out)] == [f"{n:03}" for n in range(300)]
    assert all(sum(row["choices"].values()) == pytest.approx(1) for row in read_rows(out))


def test_what_would_fail_every_row_is_refused_first(zoo, tmp_path):
    picture(9, 9).save(tmp_path / "a.png")
    (tmp_path / "mine.jsonl").write_text("my notes")
    cases = {
        "does not exist": ["--input", "b.png", "-o", "out"],
        "needs at least 25": ["--input", "a.png", "-o", "out", "--max-image-tokens", 3],
        "exists without a readable": ["--input", "a.png", "-o", "mine.jsonl"],
    }
    for named, flags in cases.items():
        assert named in refusal("batch", zoo.artifact("llava"), *flags, cwd=tmp_path)
    assert (tmp_path / "mine.jsonl").read_text() == "my notes" and not (tmp_path / "out").exists()
