import pytest
import trustme

from tests.support.logs import append, tgi_start
from tests.support.programs import ADMIN_TOKEN, bearer, http, wait_for


@pytest.mark.slow
def test_tls_with_a_private_ca(programs, tmp_path):
    authority, chain, ca = trustme.CA(), tmp_path / "chain.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(chain)
    authority.cert_pem.write_to_path(ca)
    append(tmp_path / "engine.log", tgi_start())
    server = programs.server("--tls-cert", chain)
    options = ("--log", tmp_path / "engine.log", "--id", "worker", "--control-url", server.url)
    distrustful = programs.sidecar(*options)
    distrustful.says("certificate.*--ca-file")
    distrustful.stop()
    programs.sidecar(*options, "--ca-file", ca)
    asking = {"headers": bearer(ADMIN_TOKEN), "verify": str(ca)}
    wait_for(lambda: http.get(f"{server.url}/api/v1/workers/worker", **asking).ok)
    assert (
        "Secure"
        in http.get(f"{server.url}/?token={ADMIN_TOKEN}", verify=str(ca)).headers["Set-Cookie"]
    )


def test_a_sidecar_that_is_shut_down_says_goodbye(programs, tmp_path):
    server = programs.server()
    append(tmp_path / "engine.log", tgi_start())
    sidecar = programs.sidecar(
        "--log", tmp_path / "engine.log", "--id", "worker", "--control-url", server.url
    )
    server.until("worker", lambda status: status["health"]["state"] == "ok")
    sidecar.stop()
    server.until("worker", lambda status: status["health"]["state"] == "stopped")
    worker = server.get("/api/v1/workers/worker").json()
    assert worker["goodbye"] is True
    assert worker["troubles"] == []


@pytest.mark.slow
def test_a_pause_holds_a_new_worker_back_and_a_request_recalibrates_it(programs, servers):
    server, engine = programs.server(), servers.simulated("tgi")

    def send(method, path, **body):
        http.request(method, f"{server.url}/api/v1{path}", json=body, headers=bearer(ADMIN_TOKEN))

    send("PUT", "/calibration", paused=True)
    options = ("--id", "worker", "--control-url", server.url, "--engine-url", engine.url)
    programs.sidecar(
        "--log", engine.log_path, *options, "--max-concurrency", 1, "--output-tokens", 2
    )
    server.until("worker", lambda status: "paused" in (status["calibration_note"] or ""))
    assert engine.most_open == 0
    send("PUT", "/calibration", paused=False)
    first = server.until("worker", lambda status: status["calibration"])["calibration"]
    send("POST", "/workers/worker/recalibrate")
    server.until("worker", lambda status: status["calibration"]["time"] > first["time"])
    assert not server.get("/api/v1/workers/worker").json()["recalibration_pending"]
