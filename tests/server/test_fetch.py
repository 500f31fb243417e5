"""Fetching image URLs, against a loopback server. The address rule is tested without sockets."""

import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network

import openai
import pytest
import trustme

from support.pictures import encoded, picture
from support.servers import serving
from vlmc import Limits, VlmcError
from vlmc.server.fetch import Fetcher, is_allowed

PNG = encoded(picture(64, 64))
ONLY_THIS_HOST = [ip_network("127.0.0.1/32")]


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1", "100.64.0.1"),
        *(
            "0.0.0.0",
            "224.0.0.1",
            "240.0.0.1",
            "255.255.255.255",
            "::",
            "::1",
            "fe80::1",
            "fd00::1",
        ),
        *("fec0::1", "ff0e::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"),
    ],
)
def test_private_addresses_are_refused(address):
    assert not is_allowed(address)


def test_public_and_listed_addresses_are_allowed():
    assert all(map(is_allowed, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))
    listed = [ip_network("10.1.0.0/16")]
    assert is_allowed("10.1.2.3", listed) and not is_allowed("10.2.0.1", listed)


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        redirects = {
            "/moved": "/image",
            "/loop": "/loop",
            "/unlisted": f"http://127.0.0.2:{self.server.server_port}/image",
            "/file": f"file://{__file__}",
        }
        self.send_response(302 if self.path in redirects else 404 if self.path == "/gone" else 200)
        self.send_header("Location", redirects.get(self.path, ""))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(PNG)
            for _ in range(100 if self.path in ("/large", "/slow") else 0):
                self.wfile.write(bytes(50_000 if self.path == "/large" else 1))
                time.sleep(0 if self.path == "/large" else 0.1)

    def log_message(self, *args):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("/loop", "redirects more than 3 times"),
        ("/unlisted", "private address"),
        ("/file", "must be a data, http or https URL"),
        ("/gone", "HTTP status 404"),
        ("/large", "larger than the limit"),
        ("/slow", "took over 1 s"),
    ],
)
def test_limits(host, path, named):
    fetch = Fetcher(Limits(image_bytes=100_000, url_seconds=1), ONLY_THIS_HOST)
    with pytest.raises(VlmcError, match=f"the part.*{named}"):
        fetch(host.url + path, "the part")


def test_an_unlisted_host_is_never_contacted(host):
    with pytest.raises(VlmcError, match="private address"):
        Fetcher(Limits())(host.url + "/image", "the part")
    assert host.seen == []


def test_through_the_server(zoo, host):
    def url(path):
        return {"type": "image_url", "image_url": {"url": host.url + path}}

    flags = "--allow-image-urls", "--allow-image-network", "127.0.0.1"
    with serving(zoo.artifact("llava"), *flags) as server:
        assert server.say(url("/moved"), "What?") == server.say(PNG, "What?")
        with pytest.raises(openai.BadRequestError, match=r"content\[1\].*404"):
            server.chat(url("/image"), url("/gone"))


def test_https_checks_the_certificate(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    fetch = Fetcher(Limits(), ONLY_THIS_HOST)
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.socket, server.seen = context.wrap_socket(server.socket, server_side=True), []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}/image?size=2"
        with pytest.raises(VlmcError, match="certificate verify failed"):
            fetch(url, "the part")
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert fetch(url, "the part") == PNG
        assert server.seen == ["/image?size=2"]
        server.shutdown()
