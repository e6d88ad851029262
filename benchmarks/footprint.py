"""The sidecar's memory, its CPU when idle, and how soon a failure reaches the server."""

import contextlib
import json
import math
import os
import random
import resource
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import logs
from benchmarks.programs import Worker, running_worker
from benchmarks.speed import LINES

_IDLE_SECONDS = 30
_FAILURES = 100
_CONNECTIONS = 1000
_METRICS = Path(__file__).parent.parent / "tests/corpus/vllm/healthy.metrics.txt"
_START = [
    "(APIServer pid=1) INFO 03-04 10:00:00 [api.py:1] non-default args: {'model': 'acme/chat'}",
    "INFO:     Application startup complete.",
]
_CRASH = "(EngineCore pid=2) ERROR 03-04 10:00:09 [core.py:1] EngineCore failed to start."
_META = {"finish_reason": {"type": "stop"}, "completion_tokens": 1, "e2e_latency": 1.0}


def _tgi_line(text: str) -> str:
    span = {"parameters": text, "total_time": "5µs"}
    record = {
        "timestamp": "",
        "message": "Success",
        "target": "text_generation_router",
        "span": span,
    }
    return json.dumps(record, ensure_ascii=False)


def _as_docker_splits_it(line: str) -> list[str]:
    pieces = [line[start : start + 16384] for start in range(0, len(line), 16384)]
    pieces[-1] += "\n"
    return [json.dumps({"log": piece, "stream": "stdout"}, ensure_ascii=False) for piece in pieces]


def _sglang_json(size: int) -> str:
    record = {"event": "request.finished", "obj": {"input_ids": [12345] * (size // 7)}}
    return f"[2026-01-01 00:00:00] {json.dumps(record | {'out': {'meta_info': _META}})}"


def _sglang_text(size: int) -> str:
    request, out = f"GenerateReqInput(text='{'x' * size}')", {"meta_info": _META}
    return f"[2026-01-01 00:00:00] Finish: obj={request}, out={out}"


_LONG_LINES: dict[str, Callable[[int], list[str]]] = {
    "TGI JSON with an emoji": lambda size: [_tgi_line("x" * size + "\N{GRINNING FACE}")],
    "the same in Docker's pieces": lambda size: _as_docker_splits_it(
        _tgi_line("x" * size + "\N{GRINNING FACE}")
    ),
    "SGLang JSON token ids": lambda size: [_sglang_json(size)],
    "SGLang text": lambda size: [_sglang_text(size)],
}


@contextlib.contextmanager
def _worker(*options: object) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory() as name:
        log = Path(name, "engine.log")
        log.touch()
        with running_worker(Path(name), log, *options) as worker:
            yield worker


class _IdleVllm(BaseHTTPRequestHandler):
    """A simulated engine: it logs each probe, and answers scrapes with a real vLLM's page."""

    protocol_version = "HTTP/1.1"
    worker: Worker | None = None

    def do_GET(self) -> None:
        models = json.dumps({"data": [{"id": "acme/chat", "owned_by": "vllm"}]}).encode()
        body = _METRICS.read_bytes() if self.path == "/metrics" else models
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if self.worker is not None and self.worker.log.exists():
            self.worker.append(f'INFO:     127.0.0.1:1 - "GET {self.path} HTTP/1.1" 200 OK')

    def do_POST(self) -> None:
        """Take an export of metrics."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Engine(ThreadingHTTPServer):
    request_queue_size = _CONNECTIONS

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore the clients that leave at the end of a measurement."""


def _idle(*options: object) -> str:
    with _worker(*options) as worker:
        _IdleVllm.worker = worker
        worker.append(*_START)
        worker.until(lambda status: status["health"]["state"] == "ok")
        time.sleep(5)
        before = worker.sidecar.cpu_seconds
        time.sleep(_IDLE_SECONDS)
        share = (worker.sidecar.cpu_seconds - before) / _IDLE_SECONDS
        return f"{share:.2%} of a core, {worker.sidecar.peak_mebibytes:.1f} MiB at peak"


def _exporting(*options: object) -> str:
    with _Engine(("127.0.0.1", 0), _IdleVllm) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}",
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
        }
        with mock.patch.dict(os.environ, variables):
            result = _idle(*options)
        receiver.shutdown()
        return result


@contextlib.contextmanager
def _connections(port: int, *, are_waiting: bool) -> Iterator[None]:
    """Each has sent a request. A waiting client has sent only the first part of one."""
    request = f"GET /v1/models HTTP/1.1\r\nX-Padding: {'x' * 300}\r\n" + "\r\n" * (not are_waiting)
    with contextlib.ExitStack() as stack:
        for _ in range(_CONNECTIONS):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(request.encode())
        yield


def _has_read(lines: int) -> Callable[[Any], bool]:
    return lambda status: bool(status["lines"]["read"] == lines)


def _ten_times_the_log(folder: Path) -> str:
    """Each copy is deleted once it is read, to spare the disk."""
    source = folder / "tgi.log"
    if not source.exists():
        logs.write_log(source, logs.tgi_lines, LINES)
    with _worker("--interval", 1) as worker:
        for copy in range(1, 11):
            with worker.log.open("ab") as log, source.open("rb") as lines:
                log.writelines(lines)
            worker.until(_has_read(copy * LINES), every=0.25)
            worker.log.unlink()
        return f"{worker.sidecar.peak_mebibytes:.1f} MiB at peak"


def _long_lines(lines_of: Callable[[int], list[str]]) -> str:
    with _worker("--interval", 0.5) as worker:
        for size in (8_000_000, 50_000_000, 8_000_000, 8_000_000):
            worker.append(*lines_of(size))
        worker.until(
            lambda status: (status["requests"]["finished"], status["lines"]["oversized"]) == (3, 1)
        )
        return f"{worker.sidecar.peak_mebibytes:.1f} MiB at peak"


def _time_to_failed() -> str:
    delays, chance = [], random.Random(1)
    with _worker() as worker:
        for _ in range(_FAILURES):
            worker.append(*_START)
            worker.until(lambda status: status["phase"] == "ready")
            time.sleep(chance.uniform(0, 0.25))
            written = time.monotonic()
            worker.append(_CRASH)
            worker.until(lambda status: status["phase"] == "failed", every=0.005)
            delays.append(time.monotonic() - written)
    p50, p99 = (sorted(delays)[math.ceil(_FAILURES * share) - 1] for share in (0.5, 0.99))
    return f"p50 {p50:.2f} s, p99 {p99:.2f} s"


def _time_to_stop() -> str:
    with _worker() as worker:
        worker.until(lambda status: status)
        worker.server.process.send_signal(signal.SIGSTOP)
        asked = time.monotonic()
        worker.sidecar.process.terminate()
        worker.sidecar.process.wait()
        return f"{time.monotonic() - asked:.1f} s"


def measure(folder: Path) -> Iterator[tuple[str, str]]:
    yield "idle, logs only", _idle()
    with _Engine(("127.0.0.1", 0), _IdleVllm) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{engine.server_port}"
        yield "idle, with probes and scrapes (simulated engine)", _idle("--engine-url", url)
        yield "the same with an OTLP export each second", _exporting("--engine-url", url)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for kind in ("idle", "waiting"):
            with _connections(engine.server_port, are_waiting=kind == "waiting"):
                name = f"{_CONNECTIONS:,} {kind} connections (simulated engine)"
                yield name, _idle("--engine-url", url, "--stall-after", 600)
        engine.shutdown()
    for name, lines_of in _LONG_LINES.items():
        yield f"lines of 8 and 50 MB, {name}", _long_lines(lines_of)
    yield "fatal line to failed at the server", _time_to_failed()
    yield "SIGTERM to exit, with a frozen server", _time_to_stop()
    yield f"{10 * LINES:,} lines", _ten_times_the_log(folder)
