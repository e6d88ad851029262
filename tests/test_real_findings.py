"""Findings beside a real llama-server, as its traffic, its machine and its flags change.

A slowdown can be staged only on an otherwise quiet machine, so `make bench` runs that test.
"""

import contextlib
import itertools
import os
import secrets
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

from tests.support.programs import free_port, outside_program, wait_for

WINDOW = 15
# A finding needs about one window to come and one to go.
PATIENCE = 8 * WINDOW
MAX_REQUESTS = 20_000
CORE = max(os.sched_getaffinity(0))


def give_priority(pid):
    """False if this user may not shield a process from the machine's other work."""
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, {CORE})
            try:
                os.setpriority(os.PRIO_PROCESS, thread.id, -20)
            except PermissionError:
                return False
    # With autogroups, sessions share the CPU equally whatever their processes' priority.
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/autogroup").write_text("-20")
    return True


def findings_in(status):
    return {each["id"]: each for each in status["findings"]}


class Clients:
    """They send at a steady rate, in groups, and keep their own timings."""

    def __init__(self, url):
        self.url, self.timings, self._stop = url, [], threading.Event()
        self.set()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def set(self, rate=4, prompt=298, group=1):
        self._rate, self._prompt, self._group = rate, prompt, group

    def close(self):
        self._stop.set()
        self._thread.join()

    def _run(self):
        due, slots = time.monotonic(), threading.Semaphore(12)
        with ThreadPoolExecutor(12) as pool:
            for _ in range(MAX_REQUESTS):
                due = max(due + self._group / self._rate, time.monotonic() - 1)
                if self._stop.wait(due - time.monotonic()):
                    return
                for _ in range(self._group):
                    if slots.acquire(blocking=False):
                        pool.submit(self._ask).add_done_callback(lambda _: slots.release())

    def _ask(self):
        body = {"prompt": secrets.token_hex(self._prompt // 2), "max_tokens": 100}
        with requests.Session() as session, contextlib.suppress(requests.RequestException):
            session.trust_env = False
            reply = session.post(f"{self.url}/v1/completions", json=body, timeout=60)
            if reply.ok:
                self.timings.append((time.monotonic(), reply.elapsed.total_seconds()))


class Worker:
    def __init__(self, programs, model, *, shields):
        program = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
        self.programs, self._log, port = programs, programs.folder / "engine.log", free_port()
        options = "--host 127.0.0.1 --offline -t 1 -c 4096 -np 2 -kvu --cache-ram 0 --metrics"
        self._command = [program, "-m", model, "--port", port, *options.split()]
        options = ("--log", self._log, "--window", WINDOW, "--calibrate", "never")
        self.sidecar = programs.sidecar(*options, env={"ENGINEWATCH_ENGINE_URL": ""})
        self._engine, self._starts, self._shields = None, itertools.count(1), shields
        self.restart()
        self.clients = Clients(f"http://127.0.0.1:{port}")

    def restart(self, *flags):
        if self._engine:
            self._engine.kill()  # it would wait for its clients, who do not stop
        with self._log.open("ab") as log:
            self._engine = self.programs.start(
                *self._command, *flags, stdout=log, stderr=log, start_new_session=True
            )
        start = next(self._starts)
        self.sidecar.until(lambda status: status["starts"] == start and status["flags"])
        self.is_shielded = self._shields and give_priority(self._engine.process.pid)

    def until(self, condition, allowed):
        """No finding but the allowed ones may show on the way."""
        allowed = allowed | (
            set() if self.is_shielded else {"cpu_contention", "engine_slower", "queueing"}
        )

        def check():
            time.sleep(0.3)
            status = self.sidecar.status()
            found = findings_in(status)
            assert found.keys() <= allowed, found
            return condition(status, found) and (status, found)

        return wait_for(
            check, PATIENCE, lambda: self.sidecar.stderr + str(self.sidecar.status()["recent"])
        )

    def shows(self, right, also_true=frozenset()):
        return self.until(lambda _, found: right <= found.keys(), right | also_true)

    def settles(self, lingering=frozenset()):
        """The findings clear, and none comes for a whole window of normal traffic."""
        self.clients.set()
        self.until(lambda _, found: not found, lingering)
        began = time.monotonic()
        return self.until(lambda *_: time.monotonic() > began + WINDOW, set())[0]


@pytest.fixture
def worker(programs, tiny_model, request):
    is_timed = request.node.get_closest_marker("accuracy") is not None
    worker = Worker(programs, tiny_model, shields=is_timed)
    yield worker
    worker.clients.close()


@pytest.mark.accuracy
@pytest.mark.timeout(900)
def test_each_change_gives_the_right_finding_and_no_wrong_one_and_clears(worker):
    recent = worker.settles()["recent"]
    assert recent["requests_per_second"] == pytest.approx(4, rel=0.1)
    assert (round(recent["mean_prompt_tokens"]), recent["mean_output_tokens"]) == (300, 100)

    worker.clients.set(prompt=1200)
    _, found = worker.shows({"longer_prompts"}, {"queueing"})
    assert "prompts grew from 300 to" in found["longer_prompts"]["text"]
    worker.settles({"longer_prompts", "queueing"})

    worker.clients.set(rate=200)
    _, found = worker.shows({"more_traffic", "queueing"})
    assert "--parallel" in found["queueing"]["hint"]
    began = time.monotonic()
    status, _ = worker.until(lambda *_: time.monotonic() > began + WINDOW / 2, found.keys() | set())
    e2e = status["recent"]["latency"]["e2e"]
    own = [each for ended, each in worker.clients.timings if ended > time.monotonic() - WINDOW]
    assert e2e["mean"] == pytest.approx(statistics.mean(own), rel=0.1)
    worker.settles({"more_traffic", "queueing"})

    spin = f"import time\nend = time.time() + {PATIENCE}\nwhile time.time() < end: pass"
    hogs = [
        worker.programs.start(sys.executable, "-c", spin, start_new_session=True) for _ in range(3)
    ]
    for hog in hogs:
        give_priority(hog.process.pid)
    worker.shows({"cpu_contention"}, {"queueing"})
    for hog in hogs:
        hog.kill()
    worker.settles({"cpu_contention", "queueing"})

    worker.restart("-ub", 1, "-fa", "off", "-ctk", "q8_0")
    status, found = worker.shows({"changed_at_restart"}, {"queueing"})
    assert "--ubatch-size: default to 1" in status["restart_changes"]
    assert "--flash-attn: default to off" in found["changed_at_restart"]["text"]
    worker.restart()
    worker.settles()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_requests_that_fail_for_lack_of_cache_are_a_finding_until_they_stop(worker):
    # Each prompt fits the cache that the slots share, but two at once do not.
    worker.clients.set(rate=2, prompt=2400, group=2)
    status = worker.sidecar.until(lambda status: "requests_failing" in findings_in(status))
    assert "--ctx-size" in findings_in(status)["requests_failing"]["hint"]
    worker.sidecar.until_health("degraded")
    assert worker.sidecar.get("/readyz").ok
    worker.clients.set(rate=2, prompt=20)
    worker.sidecar.until(lambda status: "requests_failing" not in findings_in(status))
    worker.sidecar.until(lambda status: status["health"]["state"] in ("ok", "saturated"))
