import time

import pytest

from tests.control.conftest import report
from tests.support.programs import ADMIN_TOKEN, TOKEN, bearer, http

READING = [
    "/api/v1/workers",
    *(f"/api/v1/workers/box{end}" for end in ("", "/history", "/incidents")),
]


@pytest.mark.parametrize("path", READING)
def test_only_the_admin_token_reads(api, path):
    api.post(report())
    statuses = [
        api.get(path, token).status_code for token in ("", "wrong", "é", TOKEN, ADMIN_TOKEN)
    ]
    assert statuses == [401, 401, 401, 403, 200]


def test_only_the_sidecar_s_token_reports(api):
    assert [api.post(report(), token=token).status_code for token in ("wrong", ADMIN_TOKEN)] == [
        401,
        403,
    ]
    assert api.get("/api/v1/workers").json() == {"workers": [], "next": None}
    assert api.get("/api/v1/workers/box").status_code == 404
    assert http.get(f"{api.url}/healthz").status_code == 200


def test_a_repeat_or_a_late_report_changes_nothing(api):
    api.post(report(1, finished=5), report(2, finished=9))
    before = api.get("/api/v1/workers/box").json()
    receipt = api.post(report(2, finished=100), report(1, finished=100)).json()
    assert receipt == {"accepted": 2, "rejected": [], "requests": []}
    assert api.get("/api/v1/workers/box").json() == before
    assert api.finished() == 9


def test_a_new_epoch_replaces_the_totals_and_the_old_one_cannot_return(api):
    api.post(report(7, finished=50), report(1, finished=3, epoch="second"))
    api.post(report(8, finished=51))
    assert api.finished() == 3


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (report(worker="../etc"), "worker"),
        (report(worker="box\n"), "worker"),
        (report(version=2), "version 2"),
        (report(sequence=2**70), "sequence"),
        (report(status={"starts": "many"}), "starts"),
        (report(time=1e300), "time"),
        ("text", "object"),
    ],
)
def test_a_bad_report_is_named_and_the_rest_is_taken(api, bad, words):
    receipt = api.post(bad, report(finished=4, from_a_later_release=True)).json()
    assert (receipt["accepted"], receipt["rejected"][0]["index"]) == (1, 0)
    assert words in receipt["rejected"][0]["reason"]
    assert api.finished() == 4


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b"[]", 400), (b"\xff", 400), (b" " * 9_000_000, 413)],
    ids=range(4),
)
def test_a_bad_body(api, body, status):
    assert (
        http.post(f"{api.url}/api/v1/reports", data=body, headers=bearer(TOKEN)).status_code
        == status
    )


def test_pages_of_workers(api):
    names = [f"box-{number}" for number in range(5)]
    api.post(*(report(worker=name) for name in names))
    first = api.get("/api/v1/workers?limit=3").json()
    second = api.get(f"/api/v1/workers?limit=3&cursor={first['next']}").json()
    assert [worker["id"] for worker in first["workers"] + second["workers"]] == names
    assert second["next"] is None
    assert api.get("/api/v1/workers?limit=0").status_code == 400


def test_history_keeps_the_last_report_of_each_minute(api):
    minute = time.time() // 60 * 60
    times = (minute - 120, minute - 110, minute - 60)
    api.post(*(report(n, finished=n, time=at) for n, at in enumerate(times, 1)))
    points = api.get("/api/v1/workers/box/history").json()["history"]
    assert [point["requests"]["finished"] for point in points] == [2, 3]


def test_an_incident_is_refined_and_not_doubled(api):
    api.post(report(1, incidents=[{"number": 1, "kind": "crash"}]))
    api.post(report(2, incidents=[{"number": 1, "kind": "oom", "evidence": ["a"]}]))
    incidents = api.get("/api/v1/workers/box/incidents").json()["incidents"]
    assert [(each["kind"], each["evidence"]) for each in incidents] == [("oom", ["a"])]
