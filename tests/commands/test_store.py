"""A checkpoint is compiled on first use, and found again."""

import json
import shutil

import pytest

import vlmc as api
from support.commands import refusal, vlmc
from support.hub import local_hub

pytestmark = pytest.mark.slow

FLAGS = "--prompt", "Hi", "--max-tokens", 5


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_folder_is_compiled_again_only_when_it_changes(zoo, tmp_path):
    folder = shutil.copytree(zoo.checkpoint("llava"), tmp_path / "models" / "mine")
    expected = vlmc("run", zoo.artifact("llava"), *FLAGS).stdout
    first = vlmc("run", "mine", *FLAGS, cwd=folder.parent)
    assert first.stdout == expected and "Compiling" in first.stderr
    for name in ("models/mine/", "mine"):
        again = vlmc("run", name, *FLAGS, cwd=tmp_path)
        assert again.stdout == expected and "Compiling" not in again.stderr
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    assert api.load(folder)._engine.manifest.text.sampling.temperature == 0.5
    [listed] = json.loads(vlmc("list", "--json").stdout)["models"]
    assert (listed["name"], listed["source"]) == ("mine", str(folder))

    (folder / "config.json").write_text('{"model_type": "blip"}')
    assert "'blip' is not supported" in refusal("run", folder, *FLAGS)
    vlmc("remove", "mine")
    assert vlmc("list").stdout == "" and (folder / "model.safetensors").exists()
    assert "the store has no mine" in refusal("remove", "mine")


def test_a_hub_id_is_found_again_offline(zoo, tmp_path):
    files = {path.name: path for path in zoo.checkpoint("llava").iterdir()}
    with local_hub(tmp_path, {"owner/model": files}) as environment:
        first = vlmc("run", "owner/model", *FLAGS, env=environment)
    shutil.rmtree(tmp_path / "hub")
    assert vlmc("run", "owner/model", *FLAGS, env=environment, cwd=tmp_path).stdout == first.stdout
    assert vlmc("list").stdout.startswith("owner/model ")
    assert "owner/model@aaaa" in vlmc("inspect", "owner/model", env=environment).stdout
