"""Targets, packed files, the checks at load, format 1, and installs outside the checkout."""

import json
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

import vlmc as api
from support.commands import refusal, vlmc
from support.emulation import EmulatedDevice, can_emulate
from support.fuzzing import SEEDED, damaged
from support.hub import local_hub
from support.pictures import picture, user
from support.servers import serving
from vlmc import cpu, engine
from vlmc.artifact import Artifact, parse_manifest
from vlmc.messages import read_messages
from vlmc_compiler.pipeline import compile_model
from vlmc_compiler.targets import TARGETS, choose_targets, runnable_targets
from vlmc_verify import probe

ROOT = Path(__file__).parents[2]
QUESTION = [user(picture(96, 64), "Hi")]


def tokens(artifact):
    return api.load(artifact).generate(QUESTION, max_tokens=12).token_ids


@pytest.fixture(scope="module")
def everywhere(zoo):
    def build(path):
        targets = ("arm64", "x86-64-v2", "x86-64-v3", "host")
        flags = [word for target in targets for word in ("--target", target)]
        vlmc("compile", zoo.checkpoint("qwen3_5"), "-o", path, *flags)

    return zoo.once("everywhere", build)


def pretend(monkeypatch, architecture, features):
    monkeypatch.setattr(cpu, "architecture", lambda: architecture)
    monkeypatch.setattr(cpu, "features", lambda: frozenset(features))


def logits(artifact):
    running = engine.Engine(Artifact(artifact))
    prompt = running.prompts.from_chat(read_messages(QUESTION))
    probe.encode_images(running, prompt)
    return running.build.target, probe.forced_logits(running, prompt, [5, 6, 7], [32, 40, 1, 1])


def test_targets_share_one_copy_of_the_weights(zoo, everywhere):
    alone = (zoo.artifact("qwen3_5") / "weights.safetensors").read_bytes()
    assert (everywhere / "weights.safetensors").read_bytes() == alone
    assert choose_targets(["all"]) == list(TARGETS.values())
    assert "no target is named sparc" in refusal("compile", "x", "--target", "sparc")


def test_the_best_supported_target_is_picked(everywhere, monkeypatch):
    artifact = Artifact(everywhere)
    assert artifact.runnable_build().target == runnable_targets()[0].name
    for name, lacking, picked in [
        ("x86-64-v3", (), "x86-64-v3"),
        ("x86-64-v3", ("fma",), "x86-64-v2"),
        ("arm64", (), "arm64"),
    ]:
        pretend(monkeypatch, TARGETS[name].architecture, set(TARGETS[name].features) - {*lacking})
        assert artifact.runnable_build().target == picked
    pretend(monkeypatch, "x86_64", ["sse3", "ssse3", "cx16", "sse4.1"])
    with pytest.raises(api.VlmcError, match=r"lacks popcnt, sse4\.2"):
        api.load(everywhere)


def test_features_as_linux_and_macos_list_them():
    linux = "flags : pni avx2 abm avx512f\nflags\t: pni avx2 abm\n"
    assert cpu.parse_cpuinfo(linux) == {"sse3", "avx2", "lzcnt"}  # what every core has
    assert cpu.parse_cpuinfo("Features\t: asimd asimddp\n") == {"neon", "dotprod"}
    mac = "machdep.cpu.features: SSE4.1 AVX1.0\nmachdep.cpu.leaf7_features: BMI1\n"
    mac += "hw.optional.arm.FEAT_DotProd: 1\nhw.optional.avx512f: 0\n"
    assert cpu.parse_sysctl(mac) == {"sse4.1", "avx", "bmi", "dotprod"}


@pytest.mark.skipif(cpu.architecture() != "x86_64", reason="it pretends to be older x86 CPUs")
@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3", "arm64"])
def test_every_target_computes_the_same_model(zoo, everywhere, tmp_path, monkeypatch, name):
    if name == "arm64" and not can_emulate():
        pytest.skip("no qemu-aarch64 or Arm runtime")
    _, native = logits(everywhere)
    # Only targets with a byte dot product round the tower's activations to 8 bits.
    isa = runnable_targets()[0].isa
    alike = TARGETS[name].isa.has_byte_dot == isa.has_byte_dot
    if alike and isa.has_fast_pairs:  # the close comparison needs float attention on both sides
        monkeypatch.setattr(type(isa), "has_fast_pairs", False)
        model = str(zoo.checkpoint("qwen3_5"))
        _, native = logits(compile_model(model, tmp_path / "a", module_cache=zoo.modules))
    pretend(monkeypatch, TARGETS[name].architecture, TARGETS[name].features)
    if name == "arm64":
        monkeypatch.setattr(engine, "Device", EmulatedDevice)
    picked, foreign = logits(everywhere)
    assert picked == name
    assert np.abs(foreign - native).max() < (0.005 if alike else 0.1) * native.std()


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="no qemu-x86_64")
@pytest.mark.parametrize(("model", "target"), [("Nehalem", "x86-64-v2"), ("Haswell", "x86-64-v3")])
def test_modules_use_no_instruction_beyond_their_target(everywhere, model, target):
    from importlib.resources import files

    command = [
        *("qemu-x86_64", "-cpu", model, files("iree._runtime_libs") / "iree-run-module"),
        *("--device=local-sync", f"--module={everywhere}/vision.{target}.vmfb"),
        *(f"--parameters=model={everywhere}/weights.safetensors", "--function=project_256"),
        *("--input=1xi32=256", "--input=256x80xf32=1", "--output="),
    ]
    assert subprocess.run(command, capture_output=True).returncode == 0
    if target == "x86-64-v3":
        command[2] = "Nehalem"
        assert subprocess.run(command, capture_output=True).returncode != 0


@pytest.fixture
def packed(zoo, tmp_path):
    vlmc("pack", zoo.artifact("llava"), "-o", path := tmp_path / "shelf" / "model.vlmc")
    return path


def test_a_packed_file_serves_every_command(zoo, packed, tmp_path):
    before = packed.read_bytes()
    packed.chmod(0o444)
    packed.parent.chmod(0o555)
    assert tokens(packed) == tokens(zoo.artifact("llava"))
    assert "hashes match" in vlmc("inspect", packed, "--check").stdout
    assert vlmc("chat", packed, "--max-tokens", 3, input="Hi\n").stdout
    vlmc("bench", packed, "--runs", 1, "--profile")
    with serving(packed) as server:
        assert server.chat("Hi").usage.completion_tokens
    vlmc("pack", packed, "-o", tmp_path / "again.vlmc")
    assert (tmp_path / "again.vlmc").read_bytes() == before
    assert list(packed.parent.iterdir()) == [packed]
    assert "not a packed artifact" in refusal("pack", packed, "-o", __file__)


def test_packed_weights_are_mapped_and_not_copied(packed):
    """A change to the file reaches a model that is already loaded."""
    model = api.load(packed)
    before = model.generate(QUESTION, max_tokens=12).token_ids
    with tarfile.open(packed) as archive:
        member = archive.getmember("weights.safetensors")
    with packed.open("r+b") as file:
        file.seek(member.offset_data + member.size // 2)
        file.write(bytes(member.size // 2))
    model._engine.forget()
    assert model.generate(QUESTION, max_tokens=12).token_ids != before


def test_a_hub_repository_that_holds_an_artifact(zoo, packed, tmp_path):
    flags = "--prompt", "Hi", "--max-tokens", 6
    repositories = {
        "owner/folder": {path.name: path for path in zoo.artifact("llava").iterdir()},
        "owner/packed": {packed.name: packed},
        "owner/checkpoint": {path.name: path for path in zoo.checkpoint("llava").iterdir()},
    }
    expected = vlmc("run", packed, *flags).stdout
    with local_hub(tmp_path, repositories) as environment:
        for name in ("owner/folder", "owner/packed"):
            assert vlmc("run", name, *flags, env=environment).stdout == expected
        assert "holds no artifact" in refusal("run", "owner/checkpoint", *flags, env=environment)


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def restate(change):
    def rewrite(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return rewrite


DAMAGE = {
    "has format 2 and this vlmc reads 1; upgrade": restate(lambda m: m.update(format=2)),
    "built with IREE 2.0": restate(lambda m: m.update(iree_version="2.0")),
    "manifest.json is damaged": restate(lambda m: m["builds"][0].update(vision="../x.vmfb")),
    "should match pattern": restate(
        lambda m: m["files"].update({"/x": m["files"]["tokenizer.json"]})
    ),
    "lacks a part of its vision module": restate(
        lambda m: m["vision"]["buckets"][0]["stages"][1].update(function="vision.absent")
    ),
    ".vmfb does not match its hash": lambda folder: flip(next(folder.glob("language.*"))),
    ".vmfb is missing": lambda folder: next(folder.glob("vision.*")).unlink(),
    "weights.safetensors has 9 bytes": lambda f: os.truncate(f / "weights.safetensors", 9),
}


@pytest.mark.parametrize("named", DAMAGE)
def test_a_damaged_artifact_does_not_start(zoo, tmp_path, named):
    DAMAGE[named](folder := shutil.copytree(zoo.artifact("llava"), tmp_path / "artifact"))
    assert named in refusal("serve", folder, "--port", 0, timeout=60)


def test_damage_that_only_a_full_check_finds(zoo, packed, tmp_path):
    folder = shutil.copytree(zoo.artifact("llava"), tmp_path / "artifact")
    flip(folder / "weights.safetensors")
    assert "weights.safetensors does not match its hash" in refusal("inspect", folder, "--check")
    os.truncate(packed, packed.stat().st_size // 2)
    assert "truncated" in refusal("inspect", packed)


def test_a_link_in_an_archive_leads_nowhere(zoo, tmp_path):
    with tarfile.open(tmp_path / "linked.vlmc", "w") as archive:
        for path in zoo.artifact("llava").iterdir():
            if path.name == "tokenizer.json":
                link = tarfile.TarInfo(path.name)
                link.type, link.linkname = tarfile.SYMTYPE, str(path)
                archive.addfile(link)
            else:
                archive.add(path, path.name)
    assert "tokenizer.json is missing" in refusal("inspect", tmp_path / "linked.vlmc")


def test_any_damage_to_a_manifest_gets_a_clear_error(zoo):
    @SEEDED
    @given(damaged(json.loads((zoo.artifact("llava") / "manifest.json").read_text())))
    def check(manifest):
        with suppress(api.VlmcError):
            parsed = parse_manifest(json.dumps(manifest).encode(), "manifest")
            assert not any("/" in name for name in parsed.files)

    check()


def test_format_1_still_opens(tmp_path):
    """Never rebuild this fixture: it stands for the artifacts that users already have."""
    fixtures = ROOT / "tests" / "fixtures"
    (path := tmp_path / "old.vlmc").write_bytes(
        lzma.decompress((fixtures / "format-1.vlmc.xz").read_bytes())
    )
    Artifact(path).check_all()
    model, expected = api.load(path), json.loads((fixtures / "format-1.json").read_text())
    for case in expected:
        assert model.generate(case["messages"], max_tokens=16).token_ids == case["token_ids"]


def test_installed_outside_the_checkout(zoo, tmp_path):
    """The runtime alone from a wheel; then the compiler, from a git URL, beside our packages."""

    def call(*command, **options):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    listed = call("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard")
    for name in (name for name in listed.splitlines() if (ROOT / name).is_file()):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    for words in ("init -q", "add -A", "-c user.name=t -c user.email=t@example.com commit -qm t"):
        call("git", "-C", "source", *words.split())
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "dist", "./source")
    call(sys.executable, "-m", "venv", "host")
    call("host/bin/pip", "install", "--no-compile", *tmp_path.glob("dist/*.whl"))
    installed = call("host/bin/pip", "list").lower()
    assert not any(name in installed for name in ("jax", "torch", "iree-base-compiler"))

    command = str(tmp_path / "host/bin/vlmc")
    flags = "--image", ROOT / "docs" / "sample.png", "--max-tokens", "8"
    expected = vlmc("run", zoo.artifact("llava"), *flags).stdout
    assert call(command, "run", zoo.artifact("llava"), *flags) == expected
    with serving(zoo.artifact("llava"), command=command) as server:
        assert server.chat(
            picture(9, 9), response_format={"type": "json_object"}
        ).usage.image_tokens
        assert "<title>vlmc" in server.request("/")[1]
    refused = subprocess.run([command, "compile", "x"], capture_output=True, text=True)
    assert refused.returncode == 1 and "vlmc[compile]" in refused.stderr

    call("host/bin/pip", "uninstall", "-y", "vlmc")
    url = f"git+file://localhost{tmp_path}/source"  # older pips want a host
    call("host/bin/pip", "install", "--no-compile", f"vlmc[compile] @ {url}")
    call(command, "compile", zoo.checkpoint("llava"))
    assert call(command, "run", *flags) == expected
    shutil.rmtree(tmp_path / "host")
