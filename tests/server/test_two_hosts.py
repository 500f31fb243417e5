"""A cluster across two network namespaces, which see each other and nothing else."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import vlmc
from support.clusters import HEAD, own_core_claims
from support.commands import VLMC, read_rows
from support.commands import vlmc as run_vlmc
from support.pictures import document, picture, user
from support.servers import asks

pytestmark = pytest.mark.slow

ADDRESSES = "192.0.2.1", "192.0.2.2"
CLIENT = """if True:
    import sys, urllib.request
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    print(direct.open(sys.argv[1], sys.stdin.buffer.read() or None, 120).read().decode())
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def inside(namespace, *command):
    return ["ip", "netns", "exec", namespace, *map(str, command)]


def start(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))

    def end():
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()

    stack.callback(lambda: process.poll() is None and end())
    return process


@pytest.fixture
def hosts():
    """The namespaces, each with a node of one CPU, and the cluster's address."""
    names = [f"vlmc-{secrets.token_hex(3)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
            pytest.skip("this machine cannot make network namespaces")
        stack.callback(ip, "netns", "delete", names[0])
        ip("netns", "add", names[1])
        stack.callback(ip, "netns", "delete", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "route", "add", "default", "dev", "wire")  # Ray finds its address by it
        stack.enter_context(own_core_claims())
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        head = start(stack, inside(names[0], sys.executable, "-c", HEAD, 1, ADDRESSES[0]), **pipes)
        address = head.stdout.readline().strip()
        node = inside(
            *(names[1], Path(sys.executable).with_name("ray"), "start", "--block"),
            *("--address", address, "--node-ip-address", ADDRESSES[1], "--disable-usage-stats"),
            *("--num-cpus", 1, "--num-gpus", 0, "--resources", '{"TPU": 0}'),
            *("--object-store-memory", 1 << 28),
        )
        joining = start(stack, node, env=os.environ | {"PYTHONUNBUFFERED": "1"}, **pipes)
        assert any("runtime started" in line for line in joining.stdout)
        yield names, address, stack


def test_prefill_on_one_host_and_decoding_on_the_other_and_a_batch_on_both(zoo, hosts, tmp_path):
    (names, address, stack), artifact = hosts, zoo.artifact("qwen3_5")
    flags = "--ray-address", address, "--threads", 1
    pools = "--replicas", 1, "--prefill-replicas", 1, "--host", ADDRESSES[0]
    serve = inside(names[0], VLMC, "serve", artifact, *pools, *flags)
    server = start(stack, serve, stderr=subprocess.PIPE)
    url = next(line for line in server.stderr if line.startswith("serving at")).split()[-1]

    def ask(path, body=None):
        client = inside(names[1], sys.executable, "-c", CLIENT, url + path)
        return json.loads(subprocess.check_output(client, input=body or "", text=True))

    health = ask("/health")
    replicas = [*health["replicas"], *health["prefill_replicas"]]
    assert {replica["host"] for replica in replicas} == set(ADDRESSES)
    parts = picture(500, 400), "and", picture(90, 200), "differ?"
    body = json.dumps({"messages": [asks(*parts)], "max_tokens": 40})
    expected = vlmc.load(artifact).generate([user(*parts)], max_tokens=40)
    assert ask("/v1/chat/completions", body)["choices"][0]["message"]["content"] == expected.text
    server.send_signal(signal.SIGTERM)
    assert server.wait(60) == 0

    (tmp_path / "in").mkdir()
    for number in range(12):
        picture(60, 40, number).save(tmp_path / "in" / f"{number}.png")
    (tmp_path / "in" / "pages.pdf").write_bytes(document("PDF", 2))
    (tmp_path / "in" / "junk.jpg").write_text("junk")
    batch = "batch", artifact, "--input", tmp_path / "in", "--max-tokens", 6, "-o"
    run_vlmc(*batch, alone := tmp_path / "alone.jsonl", check=False)
    shutil.copy(f"{alone}.settings", tmp_path / "spread.jsonl.settings")
    (spread := tmp_path / "spread.jsonl").write_bytes(alone.read_bytes()[:1500])
    resumed = inside(names[0], VLMC, *batch, spread, "--replicas", 2, *flags)
    assert "1 of 15 rows failed" in subprocess.run(resumed, capture_output=True, text=True).stderr
    assert answers(spread) == answers(alone)


def answers(path):
    """Without what depends on timing."""
    return [row | {"timings": None, "usage": None} for row in read_rows(path)]
