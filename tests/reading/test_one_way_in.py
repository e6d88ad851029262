"""An engine's state changes only inside `EngineState.apply`."""

import json
import threading

import msgspec
import pytest

from agent.reading.batch import Batch
from agent.reading.engine_state import EngineState
from agent.sidecar.loop import Sidecar
from agent.sidecar.settings import Secrets, Settings
from tests.support.logs import each_golden_log, lines_of, named_backend, new_reader, tgi_start
from tests.support.programs import wait_for
from tests.support.servers import ask


class Audit:
    """Compares each state with a copy from the end of its last `apply`."""

    def __init__(self):
        # By the state's id: the state, and its encoding.
        self._copies = {}
        self._changed = set()

    def remember(self, state):
        self._copies[id(state)] = (state, msgspec.json.encode(state))

    def compare(self, state):
        if id(state) not in self._copies:
            return
        _, before = self._copies.pop(id(state))
        now = msgspec.json.encode(state)
        if now != before:
            old_fields = json.loads(before)
            new_fields = json.loads(now)
            self._changed.update(
                name for name in new_fields if new_fields[name] != old_fields[name]
            )

    def fields_changed_elsewhere(self):
        assert self._copies, "nothing was applied to any state"
        for state, _ in list(self._copies.values()):
            self.compare(state)
        return self._changed


@pytest.fixture
def audit(monkeypatch):
    audit = Audit()
    apply = EngineState.apply

    def audited_apply(state, event):
        audit.compare(state)
        apply(state, event)
        audit.remember(state)

    monkeypatch.setattr(EngineState, "apply", audited_apply)
    return audit


def test_the_audit_notices_a_change_deep_in_the_state(audit):
    reader = new_reader()
    reader.feed(Batch(tgi_start()))
    reader.state.run.logged.add("something")
    reader.feed(Batch())
    reader.state.starts += 1
    assert len(audit.fields_changed_elsewhere()) == 2


@each_golden_log
def test_in_a_reader(audit, log):
    reader = new_reader(named_backend(log))
    reader.feed(Batch(lines_of(log.read_bytes())))
    reader.state.status()
    reader.save_parsers()
    assert audit.fields_changed_elsewhere() == set()


@pytest.mark.parametrize("backend", ["vllm", "llamacpp"])
def test_in_a_sidecar_whose_simulated_engine_serves_and_crashes(audit, servers, tmp_path, backend):
    engine = servers.simulated(backend)
    settings = Settings(
        state_dir=str(tmp_path),
        logs=[str(tmp_path / f"{backend}.log")],
        engine_url=engine.url,
        calibrate="never",
        interval=0.1,
        window=60,
    )
    sidecar = Sidecar(settings, Secrets())

    def status():
        return json.loads(sidecar.snapshot.status)

    thread = threading.Thread(target=sidecar.run)
    thread.start()
    try:
        wait_for(lambda: status()["health"]["state"] == "ok")
        ask(engine)
        wait_for(lambda: status()["requests"]["finished"] and status()["recent"])
        engine.run_out_of_memory()
        wait_for(lambda: status()["phase"] == "failed")
    finally:
        sidecar.stop()
        thread.join()
    assert audit.fields_changed_elsewhere() == set()
