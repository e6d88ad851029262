"""The shared HTTP client and the back-off."""

import contextlib
import http.server
import threading

import pytest

from agent.net.addresses import explain, may_use_proxy
from agent.net.backoff import Backoff, parse_retry_after
from agent.net.http import HttpClient


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/drip"):
            self.drip()
            return
        body = self.headers.get("Authorization", "").encode()
        self.send_response(307)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", "7")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def drip(self):
        ending = b"\r\n" if self.path == "/drip-body" else b"Slow: "
        with contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + ending)
            for _ in range(500):
                self.wfile.write(b"x")
                threading.Event().wait(0.01)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("path", ["/drip-headers", "/drip-body"])
def test_a_reply_that_drips_times_out(url, path):
    with pytest.raises(OSError) as raised:
        HttpClient(url, timeout=0.2).get(path)
    assert explain(raised.value) == "timed out"


def test_the_token_goes_through_a_proxy_whatever_netrc_says(url, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login name password word\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", url)
    monkeypatch.setenv("no_proxy", "")
    reply = HttpClient("http://control.invalid", timeout=30, token="made-up").get("/")
    assert reply.body == b"Bearer made-up"


def test_a_redirect_is_returned_and_not_followed(url):
    reply = HttpClient(url, timeout=30).get("/")
    assert reply.status == 307
    assert reply.retry_after == 7


def test_loopback_is_never_reached_through_a_proxy():
    assert not may_use_proxy("http://[::1]:8000")
    assert may_use_proxy("https://control.example")


def test_delays_double_up_to_the_longest():
    backoff = Backoff(first=1, longest=5)
    assert [backoff.delay(failures) for failures in (0, 1, 2, 3, 10**6)] == [1, 2, 4, 5, 5]


def test_a_server_cannot_ask_for_an_endless_wait():
    assert Backoff(first=1, longest=5, longest_asked=60).delay(0, retry_after=1e9) == 61


@pytest.mark.parametrize("header", ["", "soon", "-1", "Fri, 31 Dec 99999 23:59:59 GMT"])
def test_a_retry_after_that_cannot_be_read_asks_for_nothing(header):
    assert parse_retry_after(header) == 0
