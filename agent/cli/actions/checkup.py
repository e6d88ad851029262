"""The checks of `doctor`. What would be sent comes from a real sidecar on a scratch folder."""

import logging
import socket
import tempfile
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from agent import secrets
from agent.analysis.checks.gpu_faults import engine_fault, host_fault
from agent.cli.actions.launch import check_sources
from agent.engines.catalog import ENGINES
from agent.errors import CommandError
from agent.host.gpus.vendors import open_driver
from agent.net.addresses import explain
from agent.schema.hardware import engine_gpus
from agent.schema.status import LiveStatus
from agent.sidecar.calibration.calibrator import Calibrator
from agent.sidecar.loop import Preview, Sidecar
from agent.sidecar.main import read_secrets
from agent.sidecar.settings import Secrets, Settings
from agent.sidecar.sinks.reporter import Reporter
from agent.sidecar.sinks.sink import Sink
from agent.sidecar.sinks.vast.messages import Message
from agent.sidecar.sinks.vast.sender import body_of
from agent.sidecar.sinks.vast.settings import VastSettings
from agent.sidecar.sinks.vast.sink import VastSink
from agent.sidecar.state.store import StateStore
from parsers.values import MASK

_MAX_READ = 30.0


class Check(msgspec.Struct):
    name: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str


class Post(msgspec.Struct):
    url: str | None
    body: object


class Checkup(msgspec.Struct):
    checks: list[Check]
    would_send: list[Post]


class _Collected(NamedTuple):
    messages: list[Message]
    problems: list[str] = []

    def flush(self, timeout: float) -> None:
        """Nothing is sent."""

    def send(self, batch: list[Message]) -> None:
        self.messages.extend(batch)

    def withdraw_error(self) -> None:
        """A preview shows all."""

    def send_done(self, batch: list[Message]) -> None:
        self.messages.extend(batch)


def examine(settings: Settings, command: list[str]) -> Checkup:
    known, collected, preview = read_secrets(settings), _Collected([]), None
    try:
        check_sources(settings, command)
        if command:
            checks = [Check("logs", "skipped", f"'{command[0]}' exists. doctor does not start it.")]
        else:
            preview = _preview(settings, known, collected)
            checks = [_logs(preview, settings), _engine(preview), _api(preview, settings)]
            checks.append(_coverage(preview))
    except CommandError as error:
        checks = [Check("logs", "failed", str(error))]
    checks += [_server(settings, known), _gpus(preview.report.status if preview else None)]
    if vast := settings.vast:
        urls = {"control": vast.control_url, "auth": vast.auth_url}
        posts = [
            Post(urls[each.to] + each.path, body_of(each, vast.container_id, MASK))
            for each in collected.messages
        ]
        return Checkup(checks, posts)
    url = settings.control_url and f"{settings.control_url}/api/v1/reports"
    return Checkup(checks, [Post(url, {"reports": [preview.report]})] if preview else [])


def _preview(settings: Settings, known: Secrets, outlet: _Collected) -> Preview:
    def open_sinks(
        used: Settings, _: Secrets, store: StateStore, calibrator: Calibrator, wake: object
    ) -> list[Sink]:
        engine = store.checkpoint.engine
        return [VastSink(used.vast, engine, calibrator, outlet)] if used.vast else []

    # The checks say all that the sidecar would log.
    logging.getLogger("agent.sidecar").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        harmless = replace(settings, state_dir=folder, calibrate="never")
        if harmless.vast:
            harmless.vast = replace(harmless.vast, results_file=f"{folder}/results.json")
        return Sidecar(harmless, known, open_sinks).preview(_MAX_READ)


def _logs(preview: Preview, settings: Settings) -> Check:
    if not settings.has_log:
        return Check("logs", "skipped", "There is no log, so only the engine's API is watched.")
    lines = preview.report.status.lines
    if preview.source_problems:
        return Check("logs", "failed", " ".join(preview.source_problems))
    if not lines.read:
        return Check("logs", "failed", "The log is empty. Check the path, or start the engine.")
    return Check("logs", "ok", f"{lines.read:,} lines read, {lines.unreadable:,} unreadable.")


def _engine(preview: Preview) -> Check:
    status = preview.report.status
    if status.backend is None or (status.phase == "unknown" and status.health.state == "blind"):
        return Check(
            "engine", "failed", "No log line is from a known engine. Check --log and --backend."
        )
    name = " ".join(filter(None, (ENGINES[status.backend].title, status.engine_version)))
    is_down = status.phase in ("failed", "stopped")
    detail = f"{name} is {status.health.state}: {str(status.health.reason).rstrip('.')}."
    return Check("engine", "failed" if is_down else "ok", detail)


def _api(preview: Preview, settings: Settings) -> Check:
    probe, phase = preview.probe, preview.report.status.phase
    if settings.engine_url == "none":
        return Check("api", "skipped", "--engine-url is none.")
    if probe is None and phase == "ready":
        return Check(
            "api", "failed", "The log names no port, or the engine hangs. Set --engine-url."
        )
    if probe is None:
        return Check("api", "skipped", f"The engine's phase is {phase}.")
    if problem := probe.problem or probe.why_undescribed or probe.warning:
        return Check("api", "failed", problem)
    metrics = "with" if probe.scrape else "without"
    return Check("api", "ok", f"{probe.url} answers, {metrics} metrics.")


def _coverage(preview: Preview) -> Check:
    """Whether the sidecar would see failing requests, and could check each limit."""
    phase = preview.report.status.phase
    if phase != "ready":
        return Check("coverage", "skipped", f"The engine's phase is {phase}.")
    if preview.blind_spots:
        return Check("coverage", "warning", " ".join(preview.blind_spots))
    if preview.probe is None or preview.probe.problem:
        return Check("coverage", "skipped", "Waiting clients show only at the engine's address.")
    return Check("coverage", "ok", "Clients that wait or give up can be seen.")


def _server(settings: Settings, known: Secrets) -> Check:
    if settings.vast:
        return _vast_receivers(settings.vast)
    if settings.control_url is None:
        return Check("server", "skipped", "There is no --control-url.")
    if known.token is None:
        return Check(
            "server", "failed", f"Set {secrets.TOKEN} to the token that the server printed."
        )
    if problem := Reporter(settings.control_url, known.token, settings.ca_file).check():
        return Check("server", "failed", problem)
    return Check("server", "ok", f"{settings.control_url} accepts the token.")


def _vast_receivers(vast: VastSettings) -> Check:
    for url in (vast.auth_url, vast.control_url):
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        try:
            socket.create_connection((parts.hostname, port), timeout=5).close()
        except OSError as error:
            return Check("server", "failed", f"Cannot reach {url}: {explain(error)}.")
    return Check("server", "ok", "Both receivers accept connections. Nothing was posted to them.")


def _gpus(status: LiveStatus | None) -> Check:
    driver = open_driver()
    found = driver.read()
    if not found:  # an engine may run on the CPU
        return Check(
            "gpus", "skipped", f"No GPU is visible: {driver.problem or 'the driver lists none'}."
        )
    used = engine_gpus(status.gpus if status else found)
    if fault := engine_fault(used) or host_fault(used):
        return Check("gpus", "failed", f"{fault.text} {fault.hint}")
    names = ", ".join(f"{gpu.name} {gpu.id}" for gpu in used) or "none"
    return Check("gpus", "ok", f"{len(found)} visible. The engine may use {names}.")
