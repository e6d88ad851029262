"""How often an engine is scraped. The clock stands still, so no regular scrape falls due."""

from types import SimpleNamespace

import pytest
from aiohttp import web

from agent.core.scraped import Scrape
from agent.sidecar.probing import queue_sampler, schedule
from agent.sidecar.probing.schedule import ProbeSchedule, ProbeTarget
from agent.sidecar.settings import Settings
from parsers.events import Load

PAGES = {
    "llamacpp": "llamacpp:requests_processing {0}\nllamacpp:requests_deferred 0\n",
    "vllm": "vllm:num_requests_running {0}\nvllm:num_requests_waiting 0\n",
}


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    for module in (schedule, queue_sampler):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 100.0))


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


@pytest.mark.parametrize(
    ("backend", "answers", "asked", "waiting"),
    [
        pytest.param("llamacpp", [(0.01, 4, 1), (0.01, 4, 3)], 1, 1, id="a quick answer"),
        pytest.param("llamacpp", [(0.3, 4, 1), (0.01, 4, 3)], 2, 3, id="after a long step"),
        pytest.param("llamacpp", [(0.3, 4, 0), (0.3, 4, 2), *[(0.3, 4, 1)] * 9], 3, 2, id="only long steps"),
        pytest.param("llamacpp", [(0.3, 4, 2), (0.3, 0, 0), (0.3, 0, 0)], 2, 0, id="idle by then"),
        pytest.param("vllm", [(0.3, 4, 1), (0.01, 4, 3)], 1, 1, id="another engine"),
    ],
)  # fmt: skip
def test_an_answer_that_waited_for_a_step_is_asked_for_again(backend, answers, asked, waiting):
    left, clock = list(answers), queue_sampler.time

    def scrape(backend, role, has_log):
        seconds, *load = left.pop(0)
        now = clock.monotonic() + seconds
        clock.monotonic = lambda: now
        return Scrape(Load(*load))

    found = queue_sampler.QueueSampler(backend, has_log=True).scrape(
        SimpleNamespace(scrape=scrape), None
    )
    assert (len(answers) - len(left), found.load.waiting) == (asked, waiting)
    expected = pytest.approx(answers[asked - 1][0]) if backend == "llamacpp" else None
    assert found.round_trip == expected
