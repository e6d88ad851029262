"""How often an engine is scraped. The clock stands still, so no regular scrape falls due."""

from types import SimpleNamespace

import pytest
from aiohttp import web

from agent.sidecar.probing import schedule
from agent.sidecar.probing.schedule import ProbeSchedule, ProbeTarget
from agent.sidecar.settings import Settings

PAGES = {
    "llamacpp": "llamacpp:requests_processing {0}\nllamacpp:requests_deferred 0\n",
    "vllm": "vllm:num_requests_running {0}\nvllm:num_requests_waiting 0\n",
}


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: 100.0))


class ScriptedEngine:
    def __init__(self, servers, backend, has_metrics=True):
        self._page, self._running, self._scrapes = has_metrics and PAGES[backend], 0, 0
        target = ProbeTarget(servers.scripted(self._answer), backend, 1, True)
        self._schedule = ProbeSchedule(target, Settings(state_dir="", logs=["engine.log"]), None)

    async def _answer(self, request):
        if request.path == "/slots":
            return web.json_response([{"is_processing": bool(self._running)}])
        if request.path != "/metrics":
            return web.json_response({"total_slots": 1, "data": [{"id": "m", "owned_by": "vllm"}]})
        self._scrapes += 1
        return (
            web.Response(text=self._page.format(self._running))
            if self._page
            else web.Response(status=501)
        )

    def scrapes_in(self, rounds, running):
        self._running, self._scrapes = running, 0
        for _ in range(rounds):
            self._schedule.run_due(log_shows_work=bool(running), refreshes=0)
        return self._scrapes


def test_llama_server_s_queue_is_sampled_in_every_round_until_it_is_idle(servers):
    engine = ScriptedEngine(servers, "llamacpp")
    assert [engine.scrapes_in(5, running) for running in (0, 2, 0, 1)] == [1, 5, 1, 5]


@pytest.mark.parametrize(("backend", "has_metrics"), [("vllm", True), ("llamacpp", False)])
def test_an_engine_whose_wait_is_not_estimated_gets_no_further_scrapes(
    servers, backend, has_metrics
):
    assert ScriptedEngine(servers, backend, has_metrics).scrapes_in(5, running=2) == 1
