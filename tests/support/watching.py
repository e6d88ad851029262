"""A sidecar beside an engine that is a program of its own, and clients that keep their own count."""

from benchmarks.clients import Clients
from tests.support.programs import PATIENCE, free_port, http, wait_for

OUTCOMES = ("finished", "failed", "abandoned", "cancelled", "invalid")


def body(tokens, *, stream=False, prompt="Once upon a time"):
    asked = {"model": "tiny", "prompt": prompt, "max_tokens": tokens, "stream": stream}
    return asked | {"ignore_eos": True}


def both_kinds(tokens):
    return [body(tokens, stream=True), body(tokens)]


class Watched:
    def __init__(self, programs, command, env=None):
        """`command` gives the engine's command line for a port."""
        self._programs, self.log, self.port = programs, programs.folder / "engine.log", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.route = f"{self.url}/v1/completions"
        with self.log.open("ab") as log:
            environment = env and env(self.port)
            self.engine = programs.start(
                *command(self.port), env=environment, stdout=log, stderr=log
            )
        wait_for(lambda: http.get(f"{self.url}/v1/models").ok)

    def start_sidecar(self, *options):
        sources = ("--log", self.log, "--engine-url", self.url, "--calibrate", "never")
        self.sidecar = self._programs.sidecar(*sources, "--window", 60, *options)
        return self.sidecar

    def watch(self, *options):
        self._before = self.start_sidecar(*options).until(lambda status: status["recent"])[
            "requests"
        ]
        return self

    def clients(self, bodies, rate, patience, most):
        return Clients(self.route, bodies, rate, patience, most)

    def counts(self, status):
        """The clients' outcomes since the sidecar began to watch."""
        now = {name: (status["requests"][name] or 0) for name in (*OUTCOMES, "arrivals")}
        now["finished"] -= status["requests"]["calibration"]
        gains = {name: count - (self._before[name] or 0) for name, count in now.items()}
        return {name: gain for name, gain in gains.items() if gain}

    def agrees_with(self, outcomes):
        theirs = {**outcomes, "arrivals": sum(outcomes.values())}
        return wait_for(
            lambda: self.counts(status := self.sidecar.status()) == theirs and status,
            explain=lambda: f"{self.counts(self.sidecar.status())} is not {theirs}",
        )

    def states_until(self, condition, patience=PATIENCE):
        """The states that the sidecar shows until the condition holds."""
        seen = set()
        wait_for(
            lambda: seen.add(self.sidecar.status()["health"]["state"]) or condition(), patience
        )
        return seen
