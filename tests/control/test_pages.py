import csv
import re

import pytest
import requests

from tests.control.reports import report, serving
from tests.support.programs import ADMIN_TOKEN, TOKEN

SCRIPT = "<script>alert(1)</script>"


def browser():
    session = requests.Session()
    session.trust_env = False
    return session


def test_signing_in_by_link_or_form(api):
    api.post(report(worker="secret-box"))
    linked, typed, stranger = browser(), browser(), browser()
    linked.get(f"{api.url}/?token={ADMIN_TOKEN}")
    typed.post(f"{api.url}/sign-in", data={"token": ADMIN_TOKEN})
    stranger.get(f"{api.url}/?token={TOKEN}")
    stranger.post(f"{api.url}/sign-in", data={"token": TOKEN})
    assert ["secret-box" in each.get(api.url).text for each in (linked, typed, stranger)] == [
        True,
        True,
        False,
    ]
    assert stranger.get(f"{api.url}/workers/secret-box").status_code == 401
    assert ADMIN_TOKEN not in str(linked.cookies)
    assert linked.get(f"{api.url}/api/v1/workers").status_code == 401


def test_an_empty_fleet_says_how_to_join(api):
    assert f"--control-url {api.url}" in api.get("/").text
    assert api.get("/workers/nobody").status_code == 404


def test_log_text_stays_text(api):
    failure = {"kind": "oom", "message": SCRIPT, "hint": SCRIPT, "evidence": [SCRIPT]}
    health = {"state": "failed", "reason": SCRIPT}
    status = {"model": SCRIPT, "failure": failure, "health": health, "labels": {SCRIPT: SCRIPT}}
    api.post(report(status=status, incidents=[{"number": 1, **failure}]))
    for path in ("/", "/workers/box", "/incidents"):
        page = api.get(path)
        assert "&lt;script&gt;" in page.text
        assert SCRIPT not in page.text
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]


def test_a_status_with_nothing_known_still_shows(api):
    api.post(report(status={}))
    assert [api.get(path).status_code for path in ("/", "/workers/box")] == [200, 200]


def test_a_form_needs_its_own_session_s_csrf_token(api):
    def sign_in():
        page = (session := browser()).get(f"{api.url}/manage?token={ADMIN_TOKEN}").text
        return session, re.search(r'name="csrf" value="(\w+)"', page)[1]

    def pause(session, **form):
        return session.post(f"{api.url}/calibration/pause", form, allow_redirects=False).status_code

    (ours, token), (_, others) = sign_in(), sign_in()
    assert [pause(ours), pause(ours, csrf=others), pause(browser(), csrf=token)] == [403, 403, 401]
    assert api.get("/api/v1/calibration").json() == {"paused": False}
    assert (pause(ours, csrf=token), api.get("/api/v1/calibration").json()["paused"]) == (303, True)
    ours.post(f"{api.url}/sign-out", {"csrf": token})
    assert ours.get(api.url).status_code == 401


@pytest.mark.parametrize(
    ("wanted", "given"), [("/?q=a", "/?q=a"), ("//elsewhere", "/"), ("x:y", "/")]
)
def test_signing_in_leads_only_to_our_own_pages(api, wanted, given):
    options = {"params": {"next": wanted}, "data": {"token": ADMIN_TOKEN}, "allow_redirects": False}
    assert browser().post(f"{api.url}/sign-in", **options).headers["Location"] == given


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("", "down a b"),
        ("sort=-sustained", "a b down"),
        ("sort=sustained", "b a down"),
        ("health=ok&label=zone%3D2", "b"),
        ("q=VLLM+zone%3D1", "a"),
        ("health=failed&sort=nonsense&page=99", "down"),
        ("model=absent", ""),
    ],
)
def test_filters_and_order_on_the_page_and_as_csv(api, query, names):
    api.post(
        report(worker="a", status=serving(900, labels={"zone": "1"})),
        report(worker="b", status=serving(500, labels={"zone": "2"})),
        report(worker="down", status={"health": {"state": "failed"}}),
    )
    table = api.get(f"/?{query}").text.partition('id="rows"')[2]
    rows = csv.DictReader(api.get(f"/workers.csv?{query}").text.splitlines())
    assert (
        re.findall(r'href="/workers/(\w+)"', table) == [row["id"] for row in rows] == names.split()
    )


def test_log_text_is_no_formula_in_csv(api):
    api.post(report(status={"model": "=cmd()", "health": {"state": "ok", "reason": " @SUM(1)"}}))
    (row,) = csv.DictReader(api.get("/workers.csv").text.splitlines())
    assert (row["model"], row["reason"]) == ("'=cmd()", "' @SUM(1)")
