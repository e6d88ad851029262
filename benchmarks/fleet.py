"""What a large fleet costs the control server, beside a bare handler that only stores.

If BASELINE names a checkout of another version, its server is measured in the same run.
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import requests
from msgspec.structs import replace

from agent.control.api.reports import Reports
from agent.control.storage import ingest, rollups
from agent.control.storage.database import open_database
from agent.schema.health import Health, HealthState
from agent.schema.problems import Fault
from agent.schema.report import REPORT_VERSION, Report
from agent.schema.status import LiveStatus
from benchmarks.fleet_reports import HEADERS, INTERVAL, Senders, sample_report
from benchmarks.programs import Program, wait_for

WORKERS = 10_000
_STOPPED = 20_000
# A minute of reports, so that what is written once a minute is in the figure.
_ROUNDS = 60 // INTERVAL
_ALERTS = 5
_PAGES = (
    "/api/v1/scale?model=model-1",
    "/api/v1/models",
    "/api/v1/upstreams/nginx?model=model-1",
    "/",
    "/workers/worker-7",
    "/api/v1/workers",
    "/metrics",
)
_RUN_CHECKOUT = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from agent.cli.main import main; main()"
)
_Rows = Iterator[tuple[str, str]]


def _rate(server: Program, *, abridges: bool) -> tuple[float, str]:
    """Return the reports per CPU-second, and that figure in words. It ends the server."""
    try:
        wait_for(lambda: server.get("/healthz"))
        senders = Senders(server.url, WORKERS, abridges=abridges)
        senders.run(1)
        size, cpu, began = senders.bytes_sent, server.cpu_seconds, time.monotonic()
        senders.run(_ROUNDS)
        count = WORKERS * _ROUNDS
        rate = count / (server.cpu_seconds - cpu)
        per_second = count / (time.monotonic() - began)
        last = server.get(f"/api/v1/workers/worker-{WORKERS - 1}")
        if last is None or last.json().get("sequence", _ROUNDS) != _ROUNDS:
            raise SystemExit("reports were lost; the speed would mean nothing")
    finally:
        server.kill()
    mean_size = (senders.bytes_sent - size) / count
    return rate, f"{rate:,.0f} per CPU-second, {per_second:,.0f} a second, {mean_size:,.0f} bytes"


def rates(folder: Path) -> _Rows:
    ours, words = _rate(Program("server", "--db", folder / "fleet.db"), abridges=True)
    yield f"{WORKERS:,} workers on SQLite", words
    command = [sys.executable, "-m", "benchmarks.bare_server"]
    least, words = _rate(Program(folder / "bare.db", command=command), abridges=True)
    yield "bare handler", f"{words}; ours is {ours / least:.2f}x"
    if checkout := os.environ.get("BASELINE"):
        command = [sys.executable, "-c", _RUN_CHECKOUT, checkout]
        server = Program("server", "--db", folder / "baseline.db", command=command)
        theirs, words = _rate(server, abridges=False)
        yield "baseline, with whole reports", f"{words}; ours is {ours / theirs:.2f}x"


def _seconds(server: Program, path: str) -> float:
    began = time.monotonic()
    if server.get(path) is None:
        raise SystemExit(f"{path} did not answer")
    return time.monotonic() - began


def _add_stopped(path: Path) -> None:
    """Store workers that said goodbye an hour ago."""
    report = replace(sample_report(), histograms={}, goodbye=True)
    now = time.time()
    database = open_database(str(path))
    with database.begin() as connection:
        for first in range(0, _STOPPED, 1000):
            reports = []
            for number in range(first, first + 1000):
                name = f"stopped-{number}"
                url = f"http://{name}.invalid:8000"
                status = replace(report.status, model=f"model-{number % 10}", engine_url=url)
                reports.append(replace(report, worker=name, status=status))
            ingest.add(connection, [ingest.Batch(reports, report.time)], now - 3600)
        while rollups.advance(connection, now):
            pass
    database.dispose()


def _alert_delay(name: str, server: Program) -> float:
    status = LiveStatus(
        phase="failed",
        health=Health(HealthState.FAILED),
        failure=Fault("oom"),
        estimate_note="The engine is not serving.",
    )
    report = Report(REPORT_VERSION, name, "epoch", 1, time.time(), status)
    body = msgspec.json.encode(Reports([report], report.time))

    def is_sent() -> bool:
        reply = server.get("/api/v1/alerts")
        listed = reply.json()["alerts"] if reply else []
        return any(each["worker"] == name and each["told"] for each in listed)

    with requests.Session() as session:
        session.trust_env, began = False, time.monotonic()
        session.post(f"{server.url}/api/v1/reports", data=body, headers=HEADERS)
    wait_for(is_sent, every=0.25)
    return time.monotonic() - began


def _spread(seconds: list[float]) -> str:
    return f"median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s"


def delays(folder: Path) -> _Rows:
    """Alerts and answers while the workers report, with stopped workers beside them."""
    _add_stopped(folder / "large.db")
    servers = [Program("server", "--db", folder / f"{name}.db") for name in ("small", "large")]
    small, large = servers
    try:
        for server in servers:
            wait_for(functools.partial(server.get, "/healthz"))
        few = Senders(small.url, 10, abridges=True)
        many = Senders(large.url, WORKERS, abridges=True)
        many.run(2)
        with ThreadPoolExecutor(4) as pool:
            began, sent = time.monotonic(), many.sent
            loads = [pool.submit(senders.run, 2 * _ROUNDS) for senders in (few, many)]
            pairs = [
                list(pool.map(functools.partial(_alert_delay, f"failing-{number}"), servers))
                for number in range(_ALERTS)
            ]
            yield "an alert, 10 workers", _spread([pair[0] for pair in pairs])
            name = f"{WORKERS:,} workers and {_STOPPED:,} stopped"
            yield f"an alert, {name}", _spread([pair[1] for pair in pairs])
            for path in _PAGES:
                times = []
                for _ in range(15 if path in _PAGES[:2] else 5):
                    times.append(_seconds(large, path))
                    time.sleep(0.5)
                yield path, _spread(times)
            if loads[1].done():
                raise SystemExit("the reports ended before the last page was fetched")
            taken = (many.sent - sent) / (time.monotonic() - began)
            yield "reports meanwhile", f"{taken:,.0f} a second"
            for load in loads:
                load.result()
        yield "the server's peak RSS", f"{large.peak_mebibytes:.0f} MiB"
    finally:
        for server in servers:
            server.kill()


def measure(folder: Path) -> _Rows:
    yield from rates(folder)
    yield from delays(folder)
