import requests

from tests.control.conftest import report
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
    for path in ("/", "/workers/box"):
        page = api.get(path)
        assert "&lt;script&gt;" in page.text
        assert SCRIPT not in page.text
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]


def test_a_status_with_nothing_known_still_shows(api):
    api.post(report(status={}))
    assert [api.get(path).status_code for path in ("/", "/workers/box")] == [200, 200]
