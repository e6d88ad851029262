"""`report` with a real server and a real sidecar, both of which are killed on the way."""

import csv
import json

import pytest

from tests.control.reports import OOM, report
from tests.support.logs import append, tgi_record, tgi_start, tgi_success
from tests.support.programs import ADMIN_TOKEN, free_port, wait_for

AS_ADMIN = {"ENGINEWATCH_ADMIN_TOKEN": ADMIN_TOKEN}
LATE = tgi_record("Success", span={"total_time": "2.01s"})


@pytest.mark.slow
def test_the_counts_add_up_through_restarts_of_each_program(programs, tmp_path):
    log, port = tmp_path / "engine.log", free_port()
    server = programs.server("--objective", 0.9, port=port)
    url = server.url
    options = ("--log", log, "--id", "worker", "--control-url", url, "--slo-e2e", 2)
    options += ("--price-per-hour", 36)
    append(log, [*tgi_start(), *[LATE] * 500])
    sidecar = programs.sidecar(*options)
    server.until("worker", lambda status: status["health"]["state"] == "ok")
    traffic = [*[tgi_success(tokens=10)] * 19, LATE]
    append(log, traffic)
    server.kill()
    append(log, traffic)
    sidecar.kill()
    append(log, [*traffic, *tgi_start(), *traffic])
    programs.sidecar(*options)
    server = programs.server("--objective", 0.9, port=port)
    wait_for(lambda: '"requests":80,' in server.get("/api/v1/report").text)

    def run(*more):
        done = programs.run("report", "--control-url", url, *more, env=AS_ADMIN)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (model,) = json.loads(run("--since", "1h", "--json", "--html", tmp_path / "r.html"))["models"]
    assert model["requests"] == 80
    assert model["good_ratio"] == 0.95
    assert model["error_budget_left"] == 0.5
    assert model["output_tokens"] == 760
    assert model["usd"] == pytest.approx(model["watched_seconds"] / 100, abs=0.02)
    assert "1 of 1 model met the objective." in (tmp_path / "r.html").read_text()
    (row,) = csv.DictReader(run("--from", "2020-01-01", "--csv").splitlines())
    assert row["requests"] == "80"
    assert f"{model['model']}: objective met" in run()
    assert "No worker of other reported" in run("--model", "other")


def test_the_route_and_its_refusals(api):
    api.post(report(status=OOM))
    assert api.get("/api/v1/report", token="wrong").status_code == 401
    answer = api.get("/api/v1/report?since=12h").json()
    assert answer["to"] - answer["from"] == pytest.approx(12 * 3600)
    assert answer["objective"] == 0.99
    assert [each["workers"] for each in answer["incidents"]] == [["worker"]]
    assert api.get("/api/v1/report?model=%00").json()["incidents"] == []
    refused = api.get("/api/v1/report?from=yesterday")
    assert refused.status_code == 400
    assert "'yesterday' is not a time" in refused.json()["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("report", "--since", "soon"), "'soon' is not a duration"),
        (("report", "--json", "--csv"), "either --json or --csv"),
        (("server", "--objective", "99.9"), "below 1"),
    ],
)
def test_a_bad_option_is_named(programs, arguments, error):
    done = programs.run(*arguments)
    assert done.returncode == 2
    assert error in done.stderr
