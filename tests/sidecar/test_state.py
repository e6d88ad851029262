"""The checkpoint, the outbox and the sender."""

import sqlite3

import msgspec
import pytest
from aiohttp import web

from agent.core.report import Incident, Report
from agent.core.status import LiveStatus
from agent.sidecar.checkpoint import Checkpoint, StateFile
from agent.sidecar.ledger import Ledger
from agent.sidecar.outbox import MOST_REPORTS, Outbox
from agent.sidecar.reporter import Reporter
from agent.sidecar.settings import Settings
from tests.support.programs import wait_for


def test_a_commit_that_fails_changes_nothing(tmp_path):
    state = StateFile(tmp_path)
    state.load(pytest.fail)
    state.commit(Checkpoint(worker="box", epoch="e", sequence=1), {1: b"one"}, {})
    with pytest.raises(sqlite3.Error):
        state.commit(
            Checkpoint(worker="box", epoch="e", sequence=2),
            {2: b"two"},
            {"key": None, "other": object()},
        )
    stored = StateFile(tmp_path).load(pytest.fail)
    assert (stored.checkpoint.sequence, stored.outbox) == (1, {1: b"one"})


def test_with_a_full_disk_it_goes_on_says_so_and_recovers(tmp_path):
    ledger = Ledger(Settings(state_dir=str(tmp_path)), None, pytest.fail)
    large, database = {"key": b"x" * 100_000}, ledger._file._connection
    database.execute("PRAGMA max_page_count = 8")
    ledger.commit(large, None)
    assert "disk is full" in ledger.problems[0]
    database.execute("PRAGMA max_page_count = 9999")
    ledger.commit(large, None)
    assert (ledger.problems, StateFile(tmp_path).load(pytest.fail).calibrations) == ([], large)


def test_a_long_outage_costs_resolution_and_no_incident():
    outbox = Outbox({})
    for sequence in range(1, 5001):
        incidents = [Incident(sequence, "oom")] if sequence % 200 == 1 else []
        outbox.add(Report(1, "box", "e", sequence, 0, LiveStatus(), incidents=incidents))
    reports = [msgspec.json.decode(body, type=Report) for body in outbox.reports.values()]
    assert (len(reports) <= MOST_REPORTS, reports[-1].sequence) == (True, 5000)
    assert [each.number for report in reports for each in report.incidents] == list(
        range(1, 5001, 200)
    )


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ({"status": 503}, "HTTP 503"),
        ({"status": 429}, "HTTP 429"),
        ({"text": "<html>"}, "--control-url"),
    ],
)
def test_a_report_is_sent_until_a_control_server_confirms_it(servers, refusal, words):
    received, accepting = [], []

    async def handler(request):
        received.append(await request.json())
        return web.json_response({"accepted": 1}) if accepting else web.Response(**refusal)

    reporter = Reporter(servers.scripted(handler), "token")
    reporter.offer({7: b'{"sequence": 7}'})
    assert words in wait_for(lambda: reporter.problem)
    assert reporter.delivered < 7
    accepting.append(True)
    wait_for(lambda: reporter.delivered == 7)
    assert (reporter.problem, received[-1]) == (None, {"reports": [{"sequence": 7}]})
