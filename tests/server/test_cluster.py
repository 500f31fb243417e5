"""Two replicas on a local Ray cluster, on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import openai
import psutil
import pytest

import vlmc
from support.commands import refusal
from support.pictures import picture, user
from support.servers import asks, eventually, serving
from vlmc.server.cluster.routing import Affinities, affinity_keys

pytestmark = pytest.mark.slow

IMAGES = [picture(200, 120, seed) for seed in range(4)]


def health(server):
    return json.loads(server.request("/health")[1])


def test_routing_follows_conversations_and_images():
    affinities = Affinities()

    def choose(*messages, loads=(0, 0)):
        keys = affinity_keys(json.dumps({"messages": messages}).encode(), vlmc.Limits())
        return affinities.choose(keys, {n: x for n, x in enumerate(loads) if x is not None})

    answer = {"role": "assistant", "content": "Yes."}
    assert choose(asks(IMAGES[0], "What?"), loads=(0, 5)) == 0
    assert choose(asks(IMAGES[1], "What?"), loads=(5, 0)) == 1
    assert choose(asks("Why?", IMAGES[0]), loads=(5, 0)) == 0
    assert choose(asks("Hello"), loads=(5, 0)) == 1
    assert choose(asks("Hello"), answer, asks(IMAGES[2]), loads=(0, 5)) == 1
    assert choose(asks("Hello"), answer, asks("More"), loads=(0, None)) == 0


def test_two_replicas_and_the_death_of_one(zoo):
    artifact = zoo.artifact("qwen3_5")
    model = vlmc.load(artifact)
    expected = [model.generate([user(image, "What?")], max_tokens=16).text for image in IMAGES]
    with serving(artifact, "--replicas", 2, "--api-key", "k", key="k") as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        try:
            check_api(server, expected)
            check_only_loopback([psutil.Process(server.process.pid), *family])
            check_failover(server, expected, {process.pid for process in family})
            family = psutil.Process(server.process.pid).children(recursive=True)
        finally:
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        eventually(lambda: not any(is_running(process) for process in family))


def test_an_existing_cluster_is_used_and_left_as_it_was(zoo, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
    script = """if True:
        import sys, ray
        from vlmc.server.cluster.deploy import _connect

        _connect(None, 2)
        print(ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    """
    artifact, pipes = zoo.artifact("llava"), dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    expected = vlmc.load(artifact).generate([user(IMAGES[0], "What?")], max_tokens=16).text
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as cluster:
        flags = "--ray-address", cluster.stdout.readline().strip(), "--threads", 1
        assert "need 3 CPUs" in refusal("serve", artifact, "--port", 0, "--replicas", 3, *flags)
        for _ in range(2):  # the second start needs the CPUs that the first one held
            with serving(artifact, "--replicas", 2, *flags) as server:
                assert server.say(IMAGES[0], "What?") == expected
                server.process.send_signal(signal.SIGTERM)
                assert server.process.wait(60) == 0


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_api(server, expected):
    assert [server.say(image, "What?") for image in IMAGES] == expected
    for image in reversed(IMAGES):
        usage = server.chat(image, "And now?").usage
        assert usage.cached_tokens > usage.image_tokens
    assert [server.metric(f'vlmc_images_encoded{{replica="{n}"}}') for n in (0, 1)] == [2, 2]
    chunks = server.chat(IMAGES[0], "What?", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[0]
    with pytest.raises(openai.BadRequestError, match=r"content\[0\] is a PDF"):
        server.chat(b"%PDF-1.7")
    assert server.request("/v1/models")[0] == 401
    assert "<title>vlmc" in server.request("/")[1]

    endless = {"name": "a", "schema": {"type": "string", "minLength": 100_000}}
    shape = {"type": "json_schema", "json_schema": endless}
    with server.chat("Go", max_tokens=2000, stream=True, response_format=shape) as chunks:
        next(chunks)
    gone = 'vlmc_requests_total{{replica="{}",status="499"}}'
    eventually(lambda: server.metric(gone.format(0)) + server.metric(gone.format(1)) == 1)
    eventually(lambda: server.load() == (0, 0))
    log = "".join(server.log)
    assert log.count(" 200 ") >= 9 and log.count("completion_tokens=") == 9
    assert log.count(" 499 ") == log.count(" 401 ") == log.count("is a PDF") == 1


def check_only_loopback(processes):
    """The dashboard's process is the one that asks metadata addresses and reports usage."""
    alive = [process for process in processes if is_running(process)]
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in alive)
    sockets = [connection for process in alive for connection in process.net_connections()]
    assert len(sockets) > 10
    for end in (end for s in sockets for end in (s.laddr, s.raddr) if end):
        assert ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end


def check_failover(server, expected, our_processes):
    victim, answered, done = health(server)["replicas"][0]["pid"], [], threading.Event()
    assert victim in our_processes

    def client(number):
        for _ in range(5000):
            assert server.say(IMAGES[number], "What?") == expected[number]
            answered.append(number)
            if done.wait(0.02):
                return

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, number) for number in range(4)]
        try:
            eventually(lambda: len(answered) > 20)
            os.kill(victim, signal.SIGKILL)
            eventually(lambda: health(server)["status"] == "degraded")
            since = len(answered)
            eventually(lambda: len(set(answered[since:])) == 4 or any(c.done() for c in clients))
            eventually(lambda: health(server)["status"] == "ok")
        finally:
            done.set()
        for finished in clients:
            finished.result()
    assert health(server)["replicas"][0]["pid"] != victim
    for seed in (8, 9):
        server.chat(picture(64, 64, seed))
    assert server.metric('vlmc_images_encoded{replica="0"}') >= 1
