"""Results in the form of each load tester, for an imaginary engine, and a way to run commands."""

import csv
import io
import json
import math
import os
from typing import NamedTuple

import msgspec
import pytest

from agent import logging_setup
from agent.cli.main import load_command
from agent.schema.calibration import Calibration
from agent.schema.capacity import Costs, PerformanceModel

# It stands wherever a tool may write a key, a prompt or a reply.
PRIVATE = "hunter2-private"
MODEL_NAME = "acme/chat-7b"
# Ten requests a second for 1,000 tokens in and 1 out.
TEN_A_SECOND = Calibration(
    performance=PerformanceModel(costs=Costs(prefill_token=1e-4), slots=4, context_tokens=4096)
)


class Load(NamedTuple):
    """A closed loop. A step takes 10 ms and 0.2 ms for each sequence, a prompt token 0.05 ms."""

    concurrency: int = 8
    prompt: int = 500
    reply: int = 100
    succeeded: int = 400
    failed: int = 0
    pace: float = 1.0
    model: str = MODEL_NAME

    @property
    def ttft(self):
        return self.pace * (0.01 + 5e-5 * self.prompt)

    @property
    def e2e(self):
        own_work = 5e-5 * self.prompt + 2e-4 * (self.reply - 1)
        return self.pace * (0.01 * self.reply + self.concurrency * own_work)

    @property
    def tpot(self):
        return (self.e2e - self.ttft) / (self.reply - 1)

    @property
    def rate(self):
        return self.concurrency / self.e2e if self.succeeded else 0.0


def _serving(load, latencies):
    document = {
        "max_concurrency": load.concurrency,
        "duration": load.succeeded / load.rate if load.succeeded else 0.2,
        "completed": load.succeeded,
        "total_input_tokens": load.succeeded * load.prompt,
        "total_output_tokens": load.succeeded * load.reply,
        "request_throughput": load.rate,
        "generated_texts": [PRIVATE],
        "errors": [""] * load.succeeded + [PRIVATE] * load.failed,
    }
    for name, seconds in latencies.items():
        for statistic, factor in {"mean": 1, "median": 1, "std": 0.05, "p99": 1.2}.items():
            document[f"{statistic}_{name}_ms"] = 1000 * factor * seconds
    return document


def vllm(load, **more):
    document = {
        "date": "20261130-221500",
        "backend": "vllm",
        "model_id": load.model,
        "num_prompts": load.succeeded + load.failed,
        "failed": load.failed,
        "request_rate": "inf",
        "api_key": PRIVATE,
    }
    return json.dumps(document | _serving(load, {"ttft": load.ttft, "tpot": load.tpot}) | more)


def old_vllm(load):
    document = json.loads(vllm(load))
    del document["failed"], document["errors"]
    return json.dumps(document, indent=2)


def printed_by_vllm(load):
    figures = json.loads(vllm(load))
    rows = {
        "Successful requests": load.succeeded,
        "Failed requests": load.failed,
        "Maximum request concurrency": load.concurrency,
        "Benchmark duration (s)": round(figures["duration"], 2),
        "Total input tokens": figures["total_input_tokens"],
        "Total generated tokens": figures["total_output_tokens"],
        "Mean TTFT (ms)": round(1000 * load.ttft, 2),
        "Median TTFT (ms)": round(1000 * load.ttft, 2),
        "Mean TPOT (ms)": round(1000 * load.tpot, 2),
    }
    table = "".join(f"{label + ':':<40} {value:<10}\n" for label, value in rows.items())
    return (
        f"Namespace(header='{PRIVATE}')\n{' Serving Benchmark Result ':=^50}\n{table}{'=' * 50}\n"
    )


def sglang(load, server=(), **more):
    server_info = {
        "served_model_name": load.model,
        "version": "0.5.9",
        "api_key": PRIVATE,
        "tp_size": 2,
        "dp_size": 1,
        "disable_radix_cache": False,
        "disable_overlap_schedule": True,
        "max_running_requests": None,
        "max_total_num_tokens": 400_000,
        "internal_states": [{"api_key": PRIVATE, "effective_max_running_requests_per_dp": 48}],
        **dict(server),
    }
    document = {
        "request_rate": math.inf,
        "server_info": server_info,
        "total_output_tokens_retokenized": 1,
    }
    latencies = {"ttft": load.ttft, "tpot": load.tpot, "e2e_latency": load.e2e}
    return json.dumps(document | _serving(load, latencies) | more) + "\n"


def _guidellm_figures(load):
    return {
        "requests_per_second": load.rate,
        "request_latency": load.e2e,
        "prompt_token_count": load.prompt,
        "output_token_count": load.reply,
        "time_to_first_token_ms": 1000 * load.ttft,
        "inter_token_latency_ms": 1000 * load.tpot,
        "output_tokens_per_second": load.rate * load.reply,
        "time_per_output_token_ms": 1000 * load.e2e / load.reply,
    }


def guidellm_benchmark(load, strategy=None):
    metrics = {
        name: {
            "successful": {
                "mean": mean,
                "median": mean,
                "std_dev": mean / 20,
                "percentiles": {"p95": 1.1 * mean, "p99": 1.2 * mean},
            },
            "incomplete": {"mean": 0.0},
        }
        for name, mean in _guidellm_figures(load).items()
    }
    metrics["request_totals"] = {"successful": load.succeeded, "errored": load.failed}
    backend = {"model": load.model, "target": f"http://me:{PRIVATE}@gpu-7:8000/?key={PRIVATE}"}
    strategy = strategy or {"type_": "concurrent", "streams": load.concurrency}
    return {
        "config": {"strategy": strategy, "backend": backend},
        "metrics": metrics,
        "start_time": 1_796_076_900.0,
        "requests": {"successful": [{"output": PRIVATE}]},
    }


def guidellm(*loads):
    return json.dumps({"benchmarks": [guidellm_benchmark(load) for load in loads]})


def old_guidellm(load):
    benchmark = guidellm_benchmark(load)
    config = benchmark.pop("config")
    benchmark["args"] = {"strategy": config["strategy"]}
    benchmark["worker"] = {f"backend_{name}": value for name, value in config["backend"].items()}
    benchmark["request_totals"] = benchmark["metrics"].pop("request_totals")
    return json.dumps({"benchmarks": [benchmark]})


def guidellm_csv(load):
    backend = guidellm_benchmark(load)["config"]["backend"]
    columns = [
        ("Run Info", "Backend", "", json.dumps(backend)),
        ("Benchmark", "Strategy", "", f"concurrent@{load.concurrency}"),
        ("Request Counts", "Successful", "", load.succeeded),
        ("Request Counts", "Errored", "", load.failed),
    ]
    titles = [
        ("Server Throughput", "Successful Requests/Sec"),
        ("Request Latency", "Successful Sec"),
        ("Token Metrics", "Successful Input Tokens"),
        ("Token Metrics", "Successful Output Tokens"),
        ("Time to First Token", "Successful ms"),
        ("Inter Token Latency", "Successful ms"),
        ("Token Throughput", "Successful Output Tokens/Sec"),
        ("Time per Output Token", "Successful ms"),
    ]
    for title, mean in zip(titles, _guidellm_figures(load).values(), strict=True):
        ranks = [mean] * 8 + [1.1 * mean, 1.2 * mean, 2 * mean]
        figures = {"Mean": mean, "Median": mean, "Std Dev": mean / 20, "Percentiles": ranks}
        columns += [(*title, name, value) for name, value in figures.items()]
    return _as_csv(zip(*columns, strict=True))


def _aiperf_figures(load):
    """Return the distributions and the totals, each with its unit."""
    distributions = {
        "Input Sequence Length": ("tokens", load.prompt),
        "Output Sequence Length": ("tokens", load.reply),
        "Request Latency": ("ms", 1000 * load.e2e),
        "Time to First Token": ("ms", 1000 * load.ttft),
        "Inter Token Latency": ("ms", 1000 * load.tpot),
    }
    totals = {
        "Request Count": ("", load.succeeded),
        "Request Throughput": ("requests/sec", load.rate),
        "Output Token Throughput": ("tokens/sec", load.rate * load.reply),
    }
    errors = {"Error Request Count": ("", load.failed)} if load.failed else {}
    return (distributions, totals | errors) if load.succeeded else ({}, errors)


def aiperf(load, config=None):
    distributions, totals = _aiperf_figures(load)
    document = {
        title.lower().replace(" ", "_"): {"unit": unit, "avg": mean, "p50": mean, "std": mean / 20}
        for title, (unit, mean) in (distributions | totals).items()
    }
    document["input_config"] = config or {
        "models": {"items": [{"name": load.model}]},
        "endpoint": {"urls": ["http://gpu-7:8000"], "api_key": PRIVATE},
        "phases": [
            {"kind": "warmup", "concurrency": 1},
            {"kind": "profiling", "concurrency": load.concurrency},
        ],
    }
    document["error_summary"] = [{"error_details": {"message": PRIVATE}, "count": load.failed}]
    return json.dumps(document, indent=2)


def old_aiperf(load):
    endpoint = {"model_names": [load.model], "url": "gpu-7:8000", "api_key": PRIVATE}
    return aiperf(load, {"endpoint": endpoint, "loadgen": {"concurrency": load.concurrency}})


def aiperf_csv(load):
    def rows(figures, factors):
        for title, (unit, mean) in figures.items():
            yield [f"{title} ({unit})" if unit else title, *(f"{f * mean:.2f}" for f in factors)]

    distributions, totals = _aiperf_figures(load)
    return _as_csv(
        [
            ["Metric", "avg", "p50", "p95", "std"],
            *rows(distributions, (1, 1, 1.1, 0.05)),
            [],
            ["Metric", "Value"],
            *rows(totals, (1,)),
            [],
            ["Endpoint", "GPU_Index", "GPU_Name", "GPU_UUID", "Metric", "avg", "min", "max"],
            [PRIVATE, 0, "H100", "GPU-1", "GPU Power Usage (W)", 500, 100, 700],
        ]
    )


def aiperf_records(load):
    metrics = {
        title.lower().replace(" ", "_"): {"value": value, "unit": unit}
        for title, (unit, value) in _aiperf_figures(load)[0].items()
    }

    def record(index, phase="profiling", **fields):
        start, end = (
            round(1e9 * (1_796_076_900 + at / (load.rate or 1))) for at in (index, index + 1)
        )
        metadata = {"request_start_ns": start, "request_end_ns": end, "benchmark_phase": phase}
        return json.dumps({"metadata": metadata, **fields}) + "\n"

    good = (record(index, metrics=metrics) for index in range(load.succeeded))
    error = {"message": PRIVATE}
    return record(-9, "warmup", error=error) + "".join(good) + record(0, error=error) * load.failed


def _as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


FORMS = (
    *(vllm, old_vllm, printed_by_vllm, sglang),
    *(guidellm, old_guidellm, guidellm_csv),
    *(aiperf, old_aiperf, aiperf_csv, aiperf_records),
)


class Commands:
    """Runs a command in this process, which is much quicker than starting the program."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self._capsys = capsys

    def save(self, content, encoding="utf-8"):
        path = self.folder / f"file-{len(list(self.folder.iterdir()))}"
        text = content if isinstance(content, str) else msgspec.json.encode(content).decode()
        path.write_text(text, encoding, newline="")
        return path

    def run(self, name, *arguments):
        self._capsys.readouterr()
        load_command(name).main(list(map(str, arguments)), name, standalone_mode=False)
        return self._capsys.readouterr().out

    def json(self, name, *arguments):
        return json.loads(self.run(name, *arguments, "--json"))


@pytest.fixture
def commands(tmp_path, capsys, monkeypatch):
    for name in [name for name in os.environ if name.startswith("ENGINEWATCH_")]:
        monkeypatch.delenv(name)
    # Each command sets it, and this restores it.
    monkeypatch.setenv(logging_setup.LEVEL_VARIABLE, "info")
    (tmp_path / "files").mkdir()
    return Commands(tmp_path / "files", capsys)
