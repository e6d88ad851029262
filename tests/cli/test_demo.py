import pytest

from agent.demo.fleet import WORKERS
from tests.support.programs import ADMIN_TOKEN, ENGINEWATCH, Server, wait_for


def sustained(demo, name):
    """Its calibrated throughput, or None if that cannot be compared."""
    status = demo.until(name, lambda status: status["health"]["state"] == "ok")
    held = (status["calibration"] or {}).get("sustained")
    return (
        held["output_tokens_per_second"]
        if held and not (held["noisy"] or held["lower_bound"])
        else None
    )


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_demo_shows_a_simulated_fleet_and_cleans_up(programs, tmp_path):
    environment = {"ENGINEWATCH_ADMIN_TOKEN": ADMIN_TOKEN, "TMPDIR": str(tmp_path)}
    demo = programs.start(
        ENGINEWATCH, "demo", "--listen", "127.0.0.1:0", env=environment, kind=Server
    )
    states = {"sim-120": "stuck", "sim-202": "crash_looping", "sim-204": "stalled", "sim-101": "ok"}
    for name, state in states.items():
        demo.until(name, lambda status, state=state: status["health"]["state"] == state)
    hang = demo.until("sim-120", lambda status: status["hang"])["hang"]
    assert hang["summary"].startswith("Rank 1 is blocked reading a file in load_weights")
    # A busy machine blurs the calibrations, and then no twin is called slow.
    slow, *twins = (sustained(demo, name) for name in ("sim-117", "sim-101", "sim-102", "sim-103"))
    if all((slow, *twins)) and max(twins) < 1.1 * min(twins) and slow < 0.54 * min(twins):
        wait_for(lambda: "twins; power capped at 250 W; $" in demo.get("/").text)
    assert "2 workers, same OOM, all on vLLM" in demo.get("/").text
    demo.until("sim-401", lambda status: status["health"]["state"] == "degraded", 200)
    # The queue can show first, since a prompt's length is known only when it has been served.
    demo.until(
        "sim-401",
        lambda status: "longer_prompts" in [each["id"] for each in status["findings"]],
        120,
    )
    workers = demo.get("/api/v1/workers").json()["workers"]
    assert [worker["status"]["labels"] for worker in workers] == [{"simulated": "true"}] * len(
        WORKERS
    )
    for path in ("/", *(f"/workers/{worker.name}" for worker in WORKERS)):
        assert "simulated" in demo.get(path).text
    assert demo.stop() == 0
    wait_for(lambda: not demo.descendants())
    assert not list(tmp_path.glob("enginewatch-demo-*"))
