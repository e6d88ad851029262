"""Simulated sidecars that post to a control server, one report in each post."""

import asyncio
import itertools
import os
import random
import time

import aiohttp
import msgspec
import uvloop

from agent.control.api.reports import Reports
from agent.reading.engine_state import EngineState
from agent.schema.abridging import Abridger, checksum_of
from agent.schema.calibration import Calibration, Run, Sustained, Workload
from agent.schema.capacity import Costs, Estimate, Mix, PerformanceModel
from agent.schema.hardware import Gpu, Host, ProcessTree
from agent.schema.health import Health, HealthState
from agent.schema.report import REPORT_VERSION, Receipt, Report
from agent.schema.status import Latencies, LiveStatus, Recent
from benchmarks.programs import TOKENS
from parsers.events import Described, EngineLimits, Event, Finished, Load, Ready, Stage, Starting

# The sidecars' default. A machine that cannot keep up with it needs a longer one.
INTERVAL = int(os.environ.get("REPORT_INTERVAL", "5"))
HEADERS = {"Authorization": f"Bearer {TOKENS['ENGINEWATCH_TOKEN']}"}
_CONNECTIONS = 200
_FIRST_TIME = time.time() - 3600
_ROUNDS_PER_MINUTE = 60 // INTERVAL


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


def sample_report() -> Report:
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
        engine_url="http://@worker.invalid:8000",
        health=Health(HealthState.OK, "serving"),
        calibration=Calibration(runs=runs, sustained=held, workload=Workload(256, 64), time=1),
        recent=recent,
        last_minute=msgspec.structs.replace(recent, seconds=60),
        estimate=_estimate(dice),
        sources=state.sources(logged),
    )
    return Report(
        REPORT_VERSION, "@worker", "epoch", 987654321, 123456789.0, status, state.histograms
    )


class Senders:
    """A fleet of ten models. If it `abridges`, it sends what a sidecar of this version would."""

    def __init__(self, url: str, workers: int, *, abridges: bool) -> None:
        self.sent = 0
        self.bytes_sent = 0
        self.rounds = 0
        self._url = f"{url}/api/v1/reports"
        self._workers = workers
        whole = msgspec.structs.replace(sample_report(), interval=INTERVAL)
        runs = checksum_of(whole.status.calibration and whole.status.calibration.runs)
        receipt = Receipt(1, stored_runs={whole.worker: runs} if abridges else None)
        abridger = Abridger()
        self._whole = _body(whole)
        self._with_histograms = _body(abridger.abridge(whole, receipt))
        self._shortest = _body(abridger.abridge(whole, receipt))

    def run(self, rounds: int) -> None:
        """Post at the default interval, or as fast as the server answers if that is slower."""
        uvloop.run(self._post(range(self.rounds, self.rounds + rounds)))
        self.rounds += rounds

    async def _post(self, rounds: range) -> None:
        due = enumerate(itertools.product(rounds, range(self._workers)))
        began = time.monotonic()

        async def client(session: aiohttp.ClientSession) -> None:
            for number, (sequence, worker) in due:
                await asyncio.sleep(began + number * INTERVAL / self._workers - time.monotonic())
                body = self._body_of(worker, sequence)
                async with session.post(self._url, data=body) as reply:
                    if not (await reply.read()).startswith(b'{"accepted":1'):
                        raise SystemExit(f"a report was not taken: {await reply.text()}")
                self.sent += 1
                self.bytes_sent += len(body)

        connector = aiohttp.TCPConnector(limit=_CONNECTIONS)
        async with aiohttp.ClientSession(headers=HEADERS, connector=connector) as session:
            await asyncio.gather(*(client(session) for _ in range(_CONNECTIONS)))

    def _body_of(self, worker: int, sequence: int) -> bytes:
        body = self._shortest
        if sequence == 0:
            body = self._whole
        elif (sequence + worker) % _ROUNDS_PER_MINUTE in (0, 40 // INTERVAL):
            # Histograms are due in each new minute, and again once they have grown by 1%.
            body = self._with_histograms
        made = _FIRST_TIME + INTERVAL * sequence + worker % 60
        body = body.replace(b"987654321", b"%d" % sequence, 1)
        body = body.replace(b"123456789.0", b"%f" % made, 2)
        body = body.replace(b"@worker", b"worker-%d" % worker, 2)
        body = body.replace(b"@model", b"model-%d" % (worker % 10), 1)
        body = body.replace(b'"count":20000', b'"count":%d' % (20_000 + 25 * sequence), 3)
        # Real rows change in length, so SQLite cannot skip their unchanged pages.
        body = body.replace(b'"read":0', b'"read":%d' % 10 ** (sequence % 2), 1)
        body = body.replace(b"0.0081234", b"0.008%d" % (worker + sequence), 1)
        rate = 4400 + worker % 200 if worker % 101 else 2700
        return body.replace(b"1234.5,", b"%d," % rate, 1)


def _body(report: Report) -> bytes:
    return msgspec.json.encode(Reports([report], report.time))
