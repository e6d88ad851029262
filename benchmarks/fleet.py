"""What a large fleet costs the control server, beside a bare handler that only stores."""

import asyncio
import functools
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import msgspec
import requests

from agent.control.alerting import alerts
from agent.control.api.reports import Reports
from agent.control.fleet.survey import Survey
from agent.control.storage import ingest, rollups
from agent.control.storage.database import open_database
from agent.reading.engine_state import EngineState
from agent.schema.calibration import Calibration, Run, Sustained, Workload
from agent.schema.capacity import Costs, Estimate, Mix, PerformanceModel
from agent.schema.hardware import Gpu, Host, ProcessTree
from agent.schema.health import Health, HealthState
from agent.schema.problems import Fault
from agent.schema.report import REPORT_VERSION, Report
from agent.schema.status import Latencies, LiveStatus, Recent
from benchmarks.programs import TOKENS, Program, wait_for
from parsers.events import Described, EngineLimits, Event, Finished, Load, Ready, Stage, Starting

WORKERS = 10_000
_LIVE, _RETIRED = 100, 30_000
# A minute of reports, so that what is written once a minute is in the figure.
_ROUNDS, _CONNECTIONS = 12, 100
_INTERVALS, _SEQUENCES = (10, 5), itertools.count(20, 20)
_FIRST_TIME = time.time() - 3600
_PAGES = ("/", "/api/v1/models", "/workers/worker-7", "/api/v1/workers", "/metrics")


def _estimate(dice: random.Random) -> Estimate:
    costs = Costs(0.0123, 0.0081234, 0.0012345, 1.2345e-05, 1.2345e-09, 0.00012345, 1.2345e-08)
    # A fit's uncertainty is a triangular matrix.
    rows = [[float(f"{dice.random() / 1e4:.5g}") * (j <= i) for j in range(7)] for i in range(7)]
    return Estimate(
        requests_per_second=19.87,
        low=15.43,
        high=24.56,
        utilization=0.2582,
        limited_by="decode",
        basis="both",
        workload=Mix(500.12, 200.34),
        model=PerformanceModel(costs=costs, uncertainty=rows, slots=128, kv_tokens=400_000),
    )


def _template() -> bytes:
    """The report of a calibrated worker with two GPUs, after 20,000 requests of all lengths."""
    dice, state = random.Random(0), EngineState(backend="tgi")
    described = Described("3.3.6", "@model", None, 80, {"num_shard": 2, "dtype": "bfloat16"})
    stages = (Stage(name, time=index) for index, name in enumerate(("config", "weights", "warmup")))
    start: list[Event] = [Starting(0), described, *stages, EngineLimits(400_000, 8192, 4096, 128)]
    for event in (*start, Ready(9)):
        state.apply(event)
    for _ in range(20_000):
        e2e, queue, each = (dice.lognormvariate(mean, 0.7) for mean in (1, -5, -4))
        state.apply(Finished(500, 200, e2e=e2e, queue=queue, time_per_token=each))
    state.apply(Load(20, 0, 0.4))
    logged, latency = state.status(), state.histograms["e2e"].summary()
    run = Run(succeeded=200, duration=3.4123, requests_per_second=58.6712, goodput=58.6712)
    run.ttft = run.tpot = run.itl = run.e2e = latency
    runs = [
        msgspec.structs.replace(run, concurrency=level, output_tokens_per_second=93.712 * level)
        for level in (1, 2, 4, 8, 16, 32, 40, 44, 48, 64, 128)
    ]
    held = Sustained(concurrency=48, output_tokens_per_second=1234.5, limited_by="throughput")
    uuid = "GPU-8f6a1c2e-0000-4000-8000-0123456789ab"
    gpu = Gpu(uuid, "NVIDIA H100 80GB HBM3", 85_520_809_984, 700.0, uuid, 0, "00000000:18:00.0")
    latencies = Latencies(latency, latency, latency, latency)
    recent = Recent(300, 5.1234, 2561.7, 1024.68, 0.0012, latencies, 5.1301, 1537, 2, 0)
    recent.mean_prompt_tokens, recent.mean_output_tokens = 500.12, 200.34
    recent.running, recent.waiting, recent.kv_usage = 20.123, 0.1234, 0.4012
    gpu.utilization, gpu.power, gpu.temperature, gpu.memory_used = 0.93, 612.3, 71, 2**36
    status = LiveStatus(
        **msgspec.structs.asdict(logged),
        labels={"region": "eu-west", "rack": "r12"},
        host=Host("host", 64, 2**39, 2**38, 0.2, 2**40, 2**39),
        gpus=[gpu, gpu],
        process=ProcessTree(1, 4, 2.1, 2**34),
        price_per_hour=4.0,
        health=Health(HealthState.OK, "serving"),
        calibration=Calibration(runs=runs, sustained=held, workload=Workload(256, 64), time=1),
        recent=recent,
        last_minute=msgspec.structs.replace(recent, seconds=60),
        estimate=_estimate(dice),
        sources=state.sources(logged),
    )
    report = Report(
        REPORT_VERSION, "@worker", "epoch", 987654321, 123456789.0, status, state.histograms
    )
    return msgspec.json.encode(Reports([report], report.time))


async def _post(url: str, template: bytes, rounds: range, per_second: float | None = None) -> None:
    """One report a post, as sidecars send them."""
    due, began = enumerate(itertools.product(rounds, range(WORKERS))), time.monotonic()

    async def client(session: aiohttp.ClientSession) -> None:
        for number, (sequence, worker) in due:
            if per_second:
                await asyncio.sleep(began + number / per_second - time.monotonic())
            body = template.replace(b"987654321", b"%d" % sequence, 1)
            body = body.replace(
                b"123456789.0", b"%f" % (_FIRST_TIME + 5 * sequence + worker % 60), 2
            )
            body = body.replace(b"@worker", b"worker-%d" % worker, 1)
            body = body.replace(b"@model", b"model-%d" % (worker % 10), 1)
            body = body.replace(b'"count":20000', b'"count":%d' % (20_000 + 25 * sequence), 3)
            # Real rows change in length, so SQLite cannot skip their unchanged pages.
            body = body.replace(b'"read":0', b'"read":%d' % 10 ** (sequence % 2), 1)
            body = body.replace(b"0.0081234", b"0.008%d" % (worker + sequence), 1)
            body = body.replace(b"3.4123", b"3.%d" % worker, 1)  # a curve of its own
            body = body.replace(
                b"1234.5,", b"%d," % (4400 + worker % 200 if worker % 100 else 2700), 1
            )
            async with session.post(f"{url}/api/v1/reports", data=body) as reply:
                if not (await reply.read()).startswith(b'{"accepted":1'):
                    raise SystemExit(f"a report was not taken: {await reply.text()}")

    headers = {"Authorization": f"Bearer {TOKENS['ENGINEWATCH_TOKEN']}"}
    async with aiohttp.ClientSession(headers=headers) as session:
        await asyncio.gather(*(client(session) for _ in range(_CONNECTIONS)))


def _rate(server: Program, template: bytes) -> float:
    wait_for(lambda: server.get("/healthz"))
    asyncio.run(_post(server.url, template, range(1)))
    before = server.cpu_seconds
    asyncio.run(_post(server.url, template, range(1, 1 + _ROUNDS)))
    return WORKERS * _ROUNDS / (server.cpu_seconds - before)


def _seconds(server: Program, path: str) -> float:
    began = time.monotonic()
    if server.get(path) is None:
        raise SystemExit(f"{path} did not answer")
    return time.monotonic() - began


def _fill(path: Path, template: bytes, gone: int) -> None:
    """A small live fleet, and workers that have been gone for 100 days and were just retired."""
    (report,) = msgspec.json.decode(template.replace(b"@worker", b"w"), type=Reports).reports
    report.histograms, now, rules = {}, time.time(), alerts.Rules(5, [])
    database = open_database(str(path))
    with database.begin() as connection:
        for name, count, at in (("gone", gone, now - 100 * 86400), ("worker", _LIVE, now)):
            interval = 3600 if name == "worker" else 5
            reports = [
                msgspec.structs.replace(report, worker=f"{name}-{number}", interval=interval)
                for number in range(count)
            ]
            for first in range(0, count, 1000):
                batch = ingest.Batch(reports[first : first + 1000], report.time)
                ingest.add(connection, [batch], at)
        alerts.review(connection, rules, Survey(), now)
        while rollups.advance(connection, now):
            pass
    database.dispose()


def _alert_delay(server: Program, name: str) -> float:
    status = LiveStatus(
        phase="failed",
        health=Health(HealthState.FAILED),
        failure=Fault("oom"),
        estimate_note="The engine is not serving.",
    )
    report = Report(REPORT_VERSION, name, "epoch", 1, time.time(), status)
    body = msgspec.json.encode(Reports([report], report.time))
    headers = {"Authorization": f"Bearer {TOKENS['ENGINEWATCH_TOKEN']}"}

    def is_sent() -> bool:
        reply = server.get("/api/v1/alerts")
        listed = reply.json()["alerts"] if reply else []
        return any(each["worker"] == name and each["told"] for each in listed)

    with requests.Session() as session:
        session.trust_env, began = False, time.monotonic()
        session.post(f"{server.url}/api/v1/reports", data=body, headers=headers)
    wait_for(is_sent, every=0.1)
    return time.monotonic() - began


def _with_retired(folder: Path, template: bytes) -> Iterator[tuple[str, str]]:
    servers = []
    try:
        for gone in (0, _RETIRED):
            _fill(folder / f"{gone}.db", template, gone)
            servers.append(Program("server", "--db", folder / f"{gone}.db"))
        for server in servers:
            wait_for(functools.partial(server.get, "/healthz"))
        # The two servers take turns, so that a busy machine slows both alike.
        turns = {
            path: [[_seconds(server, path) for server in servers] for _ in range(15)]
            for path in (*_PAGES, "/incidents")
        }
        with ThreadPoolExecutor(2) as pool:
            turns["a failure's alert"] = [
                list(pool.map(_alert_delay, servers, [f"failing-{number}"] * 2))
                for number in range(3)
            ]
        for name, pairs in turns.items():
            clean, aged = map(statistics.median, zip(*pairs, strict=True))
            figure = f"{aged:.3f} s, {aged / clean:.2f}x a clean database"
            yield f"{name}, {_LIVE} live and {_RETIRED:,} retired", figure
    finally:
        for server in servers:
            server.kill()


def _while_reporting(server: Program, template: bytes, interval: int) -> Iterator[tuple[str, str]]:
    """A minute of evenly spread reports, and then more while the pages are fetched."""
    first, rounds, name = next(_SEQUENCES), 60 // interval, f"reports each {interval} s"
    post = functools.partial(_post, server.url, template, per_second=WORKERS / interval)
    before, began = server.cpu_seconds, time.monotonic()
    asyncio.run(post(range(first, first + rounds)))
    cpu, seconds = server.cpu_seconds - before, time.monotonic() - began
    count = WORKERS * rounds
    yield name, f"{count / seconds:,.0f} taken per second, {count / cpu:,.0f} per CPU-second"
    for path in _PAGES:
        with ThreadPoolExecutor(1) as pool:
            first, times = next(_SEQUENCES), []
            load = pool.submit(asyncio.run, post(range(first, first + 10 // interval)))
            while not load.done():
                times.append(_seconds(server, path))
                time.sleep(1)
            load.result()
        figure = f"median {statistics.median(times):.2f} s, at most {max(times):.2f} s"
        yield f"{path}, {WORKERS:,} workers, {name}", figure


def measure(folder: Path) -> Iterator[tuple[str, str]]:
    yield from _with_retired(folder, _template())
    template = _template()
    bare = Program(folder / "bare.db", command=[sys.executable, "-m", "benchmarks.bare_server"])
    server = Program("server", "--db", folder / "fleet.db")
    try:
        least, ours = _rate(bare, template), _rate(server, template)
        yield f"bare handler, reports of {len(template):,} bytes", f"{least:,.0f} per CPU-second"
        yield "server on SQLite", f"{ours:,.0f} per CPU-second, {ours / least:.2f}x the bare one"
        last = server.get(f"/api/v1/workers/worker-{WORKERS - 1}")
        if last is None or last.json()["sequence"] != _ROUNDS:
            raise SystemExit("reports were lost; the speed would mean nothing")
        for interval in _INTERVALS:
            yield from _while_reporting(server, template, interval)
        yield "the server's peak RSS", f"{server.peak_mebibytes:.0f} MiB"
    finally:
        bare.kill()
        server.kill()
