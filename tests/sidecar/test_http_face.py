import socket

import pytest

from agent.sidecar import http_face
from agent.sidecar.snapshot import Snapshot
from tests.support.programs import bearer, http


def serve(token):
    listener = socket.create_server(("127.0.0.1", 0))
    face = http_face.HttpFace(listener, token, Snapshot(b"{}", b"[{},{}]", {}, True, "ok", 0))
    return face, f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(("token", "with_it"), [("s3cr3t", 200), (None, 401)])
def test_off_loopback_the_status_needs_the_token(monkeypatch, token, with_it):
    monkeypatch.setattr(http_face, "is_loopback", lambda _: False)
    _, url = serve(token)
    given = ({}, bearer("wrong"), bearer(token))
    assert [http.get(f"{url}/status", headers=each).status_code for each in given] == [
        401,
        401,
        with_it,
    ]
    assert http.get(f"{url}/readyz").ok


def test_a_stuck_loop_is_neither_healthy_nor_ready():
    face, url = serve(None)
    face.heartbeat -= 3600
    assert [http.get(url + path).status_code for path in ("/healthz", "/readyz")] == [503, 503]
