"""Servers on loopback: the installed command, or the app on a thread for planting faults."""

import base64
import json
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
import uvicorn

from support.commands import VLMC
from support.pictures import encoded
from vlmc.artifact.reader import Artifact
from vlmc.engine.engine import Engine
from vlmc.server.app import create_app
from vlmc.server.worker import EngineWorker

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, url, key="none"):
        self.url, self.port = url, int(url.rpartition(":")[2])
        http = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=http
        )

    def chat(self, *parts, messages=None, **options):
        options = {"model": "any", "temperature": 0, "max_tokens": 16} | options
        return self.client.chat.completions.create(messages=messages or [asks(*parts)], **options)

    def say(self, *parts, **options):
        return self.chat(*parts, **options).choices[0].message.content

    def request(self, path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = _DIRECT.open(self.url + path, data, timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode(), response.headers

    def begin(self, *parts, **options):
        """Sends a request and returns its socket, for the caller to hang up on."""
        body = json.dumps({"messages": [asks(*parts)], "temperature": 0} | options).encode()
        connection = socket.create_connection(("127.0.0.1", self.port))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
        connection.sendall(head.encode() + b"\r\n\r\n" + body)
        return connection

    def load(self):
        health = json.loads(self.request("/health")[1])
        return health["active_sequences"], health["queue_depth"]

    def metric(self, name):
        lines = self.request("/metrics")[1].splitlines()
        return next((float(x.split()[-1]) for x in lines if x.startswith(name + " ")), 0.0)


@contextmanager
def serving(artifact, *flags, key="none", command=VLMC):
    command = [command, "serve", str(artifact), "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            opening = []
            while not (line := process.stderr.readline()).startswith("serving at http://127.0.0.1"):
                assert line, "".join(opening)
                opening.append(line)
            server = Server(line.split()[-1], key)
            server.process, server.log = process, []
            threading.Thread(target=server.log.extend, args=[process.stderr], daemon=True).start()
            server.load()
            yield server
        finally:
            process.kill()


@contextmanager
def serving_here(artifact, max_queue=64, **options):
    opened = Artifact(artifact)
    worker = EngineWorker(Engine(opened, **options), max_queue)
    config = uvicorn.Config(create_app(opened, worker), log_level="critical")
    running = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=running.run, args=[[listener]], daemon=True)
        thread.start()
        server = Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
        server.engine = worker.engine
        try:
            yield server
        finally:
            running.should_exit = True
            thread.join(20)


def data_url(image):
    content = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asks(*parts):
    def part(value):
        if isinstance(value, dict):
            return value
        if isinstance(value, str):
            return {"type": "text", "text": value}
        return {"type": "image_url", "image_url": {"url": data_url(value)}}

    return {"role": "user", "content": [part(value) for value in parts]}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
