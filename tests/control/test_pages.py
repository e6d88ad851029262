import csv
import html
import re
import time
from urllib.parse import urlencode

import pytest
import requests
from msgspec.structs import replace

from agent.control.context import Tokens
from agent.schema.health import Health, HealthState
from agent.schema.problems import Fault, Incident
from agent.schema.status import LiveStatus
from tests.control.reports import OOM, not_serving, report, serving, traffic
from tests.support.programs import ADMIN_TOKEN, TOKEN

SCRIPT = "<script>alert(1)</script>"


def browser():
    session = requests.Session()
    session.trust_env = False
    return session


def part_of(page, id, end):
    return page.partition(f'id="{id}"')[2].partition(end)[0]


def words_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def test_signing_in_by_link_or_form(api):
    api.post(report(worker="secret-worker"))
    linked, typed, stranger = browser(), browser(), browser()
    linked.get(f"{api.url}/?token={ADMIN_TOKEN}")
    typed.post(f"{api.url}/sign-in", data={"token": ADMIN_TOKEN})
    stranger.get(f"{api.url}/?token={TOKEN}")
    stranger.post(f"{api.url}/sign-in", data={"token": TOKEN})
    assert ["secret-worker" in each.get(api.url).text for each in (linked, typed, stranger)] == [
        True,
        True,
        False,
    ]
    assert stranger.get(f"{api.url}/workers/secret-worker").status_code == 401
    assert ADMIN_TOKEN not in str(linked.cookies)
    assert linked.get(f"{api.url}/api/v1/workers").status_code == 401


def test_an_empty_fleet_says_how_to_join(api):
    assert f"--control-url {api.url}" in api.get("/").text
    assert api.get("/workers/nobody").status_code == 404


def test_log_text_stays_text(api):
    fault = {"message": SCRIPT, "hint": SCRIPT, "evidence": [SCRIPT]}
    status = not_serving(
        model=SCRIPT,
        failure=Fault("oom", **fault),
        health=Health(HealthState.FAILED, SCRIPT),
        labels={SCRIPT: SCRIPT},
    )
    api.post(report(status=status, incidents=[Incident("oom", number=1, **fault)]))
    model = "/model?" + urlencode({"name": SCRIPT})
    for path in ("/", "/workers", "/models", model, "/workers/worker", "/incidents", "/report"):
        page = api.get(path)
        assert "&lt;script&gt;" in page.text, path
        assert SCRIPT not in page.text
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]


def test_a_status_with_nothing_known_still_shows(api):
    api.post(report(status=LiveStatus()))
    for path in ("/", "/workers", "/models", "/workers/worker", "/incidents", "/report"):
        assert api.get(path).status_code == 200, path


def test_a_form_needs_its_own_session_s_csrf_token(api):
    def pause(session, **form):
        return session.post(f"{api.url}/calibration/pause", form, allow_redirects=False).status_code

    (ours, form), (_, other_form) = admin(api), admin(api)
    token, others = form["csrf"], other_form["csrf"]
    assert [pause(ours), pause(ours, csrf=others), pause(browser(), csrf=token)] == [403, 403, 401]
    assert api.get("/api/v1/calibration").json() == {"paused": False}
    assert pause(ours, csrf=token) == 303
    assert api.get("/api/v1/calibration").json()["paused"] is True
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
        report(worker="down", status=not_serving(health=Health(HealthState.FAILED))),
    )
    table = api.get(f"/?{query}").text.partition('id="rows"')[2]
    rows = csv.DictReader(api.get(f"/workers.csv?{query}").text.splitlines())
    assert (
        re.findall(r'href="/workers/(\w+)"', table) == [row["id"] for row in rows] == names.split()
    )


def test_log_text_is_no_formula_in_csv(api):
    api.post(report(status=serving(model="=cmd()", health=Health(HealthState.OK, " @SUM(1)"))))
    (row,) = csv.DictReader(api.get("/workers.csv").text.splitlines())
    assert row["model"] == "'=cmd()"
    assert row["reason"] == "' @SUM(1)"


def admin(api):
    """A browser that is signed in, and the field that its forms need."""
    page = (session := browser()).get(f"{api.url}/manage?token={ADMIN_TOKEN}").text
    return session, {"csrf": re.search(r'name="csrf" value="(\w+)"', page)[1]}


def test_the_read_token_signs_in_and_can_change_nothing(start_api):
    api = start_api(tokens=Tokens(TOKEN, ADMIN_TOKEN, "reader", made_report=True))
    (reader := browser()).post(f"{api.url}/sign-in", data={"token": "reader"})
    assert TOKEN in api.get("/").text
    assert TOKEN not in reader.get(api.url).text
    api.post(report())
    api.send("POST", "/silences", {"match": "worker", "seconds": 99})
    api.send("POST", "/tokens", {"worker": "worker"})
    for path in ("/", "/workers/worker", "/incidents", "/manage"):
        page = reader.get(api.url + path).text
        assert re.findall(r'method="post" action="(.*?)"', page) == ["/sign-out"]
        assert not re.search(f"/retire|/revoke|{TOKEN}", page)
    form = {"csrf": re.search(r'name="csrf" value="(\w+)"', page)[1], "worker": "worker"}
    for path in ("/calibration/pause", "/workers/worker/retire", "/tokens", "/silences"):
        assert reader.post(api.url + path, form).status_code == 403
    rotated = start_api(tokens=Tokens(TOKEN, ADMIN_TOKEN, "another"))
    assert reader.get(rotated.url).status_code == 401


@pytest.mark.parametrize(
    ("match", "status", "words"),
    [
        ("   ", 400, "needs a worker"),
        ("=", 400, "needs a worker"),
        ("simulated", 422, "<code>simulated=true</code>"),
        ("sim-120, sim-204", 422, "<code>sim-120</code>"),
        ("SIM-120", 422, "<code>sim-120</code>"),
    ],
)
def test_a_silence_that_matches_nothing_is_not_saved_without_a_word(api, match, status, words):
    api.post(report(worker="sim-120", status=serving(labels={"simulated": "true"})))
    session, form = admin(api)
    reply = session.post(f"{api.url}/silences", {**form, "match": match, "seconds": 60})
    assert reply.status_code == status
    assert words in reply.text
    assert api.get("/api/v1/silences").json() == {"silences": []}


def test_silences_show_what_they_match_and_are_not_doubled(api):
    api.post(report())
    session, form = admin(api)
    for _ in range(2):
        session.post(f"{api.url}/workers/worker/silence", form)
    session.post(
        f"{api.url}/silences", {**form, "match": "w*", "seconds": 9000, "comment": "Rewiring"}
    )
    later = session.post(
        f"{api.url}/silences", {**form, "match": "new", "seconds": 9999, "anyway": 1}
    )
    assert "matches no worker now" in later.text
    listed = api.get("/api/v1/silences").json()["silences"]
    assert [(each["match"], each["workers"]) for each in listed] == [
        ("worker", ["worker"]),
        ("w*", ["worker"]),
        ("new", []),
    ]
    assert "Rewiring" in api.get("/workers/worker").text


def test_every_form_s_address_can_be_reloaded(api):
    api.post(report())
    session, _ = admin(api)
    paths = "sign-in sign-out tokens silences silences/1/end tokens/1/revoke calibration/pause"
    actions = "recalibrate cancel-recalibration retire silences/1/end"
    for path in (*paths.split(), *(f"workers/worker/{each}" for each in actions.split())):
        assert session.get(f"{api.url}/{path}").status_code == 200, path
    assert not api.get("/api/v1/workers/worker").json()["retired"]


def test_the_csv_has_the_verdict_a_date_and_natural_order(api):
    rates = {"a-1": 1000, "a-10": 1000, "a-2": 500}
    api.post(*(report(worker=name, status=serving(rate)) for name, rate in rates.items()))
    rows = list(csv.DictReader(api.get("/workers.csv?sort=id").text.splitlines()))
    assert [(row["id"], row["health"]) for row in rows] == [
        ("a-1", "ok"),
        ("a-2", "slow"),
        ("a-10", "ok"),
    ]
    assert "50% of its 2 twins" in rows[1]["reason"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", rows[0]["last_seen"])


def test_a_cause_leads_to_all_its_workers_and_a_search_finds_it(api):
    def follow(path):
        link = re.search(r'href="([^"]+)">and \d+ more', api.get(path).text)[1]
        return set(re.findall(r'href="/workers/([\w-]+)', api.get(html.unescape(link)).text))

    names = {f"gpu-{number}" for number in range(20)}
    incident = Incident("oom", OOM.failure.message, number=1, fatal=True)
    api.post(*(report(worker=name, status=OOM, incidents=[incident]) for name in names))
    api.post(report(worker="well", incidents=[Incident("nccl", number=1, message="Watchdog")]))
    assert follow("/") == follow("/incidents") == names
    (row,) = csv.DictReader(api.get("/workers.csv?q=watchdog").text.splitlines())
    assert row["id"] == "well"


def test_a_worker_s_page_names_its_twins_and_doubts_a_noisy_result(api):
    api.post(
        report(status=serving(600, gpu={"power_limit": 250}, spread=0.61)),
        report(worker="twin", status=serving(1000, gpu={"power_limit": 400})),
    )
    page = api.get("/workers/worker").text
    assert 'href="/workers/twin"' in page
    assert "400 W" in page
    assert "differed by 61%" in page


def test_a_long_timeline_can_be_followed_to_its_start(api):
    incidents = [
        Incident("oom", number=at, message=f"fault {name}.") for at, name in enumerate("abcdefgh")
    ]
    api.post(report(incidents=incidents))
    first = part_of(api.get("/workers/worker?events=5").text, "timeline", "</ol>")
    older = api.get(re.search(r'href="([^"]+)">Show older', first)[1]).text
    older = part_of(older, "timeline", "</ol>")
    assert "fault a." not in first
    assert "fault a." in older
    assert "Show older" not in older


def test_the_tiles_and_a_model_s_row_show_a_shortage_of_healthy_workers(api):
    api.post(report(status=serving(1000, recent=traffic(20, arrivals_per_second=50))))
    page = api.get("/").text
    tiles = part_of(page, "totals", "<h2>")
    assert "good" not in tiles
    assert "bad" in tiles
    for words in ("Needed at 80%", "3 short", "250%", "in requests/s"):
        assert words in page


def test_any_period_can_be_shown_and_a_wrong_one_is_explained(api):
    api.post(report())
    periods = {
        "from=2026-03-01T03:00+01:00&to=2026-03-01T04:00Z": (200, 'value="2026-03-01T02:00"'),
        "from=0&to=2999-01-01": (200, 'value="1970-01-01T00:00"'),
        "from=yesterday": (400, "is not a time"),
        "from=2026-03-02&to=2026-03-01": (400, "must start before it ends"),
    }
    for path in (
        "/?",
        "/models?",
        "/model?name=chat&",
        "/workers/worker?",
        "/incidents?",
        "/report?",
    ):
        for query, (status, words) in periods.items():
            page = api.get(path + query)
            assert page.status_code == status, path + query
            assert words in page.text, path + query


def test_a_slow_worker_has_a_hint_is_counted_and_is_not_ok(api):
    rates = {"a": 1000, "b": 1000, "slow": 500}
    api.post(*(report(worker=name, status=serving(rate)) for name, rate in rates.items()))
    page = api.get("/").text
    assert "Try: Compare its hardware" in words_of(part_of(page, "slow-slow", "</li>"))
    assert "1 worker needs action" in words_of(part_of(page, "totals", "<h2>"))
    assert "<title>(1) Fleet" in page
    rows = csv.DictReader(api.get("/workers.csv?health=ok").text.splitlines())
    assert [row["id"] for row in rows] == ["a", "b"]
    twins = words_of(part_of(api.get("/workers/slow").text, "twins", "</section>"))
    assert "slow 500 50%" in twins
    assert "The median is 1,000 output tokens/s" in twins


def test_a_worker_far_above_its_usual_latency_is_not_led_by_a_green_ok(api):
    now = time.time()
    usual = serving(recent=traffic(2, 0.1))
    api.post(
        *(report(at, time=now - 60 * (20 - at), status=usual, interval=60) for at in range(1, 10))
    )
    assert "state good" in part_of(api.get("/workers/worker").text, "state", "</ul>")
    api.post(report(20, status=serving(recent=traffic(2, 2.0)), interval=600))
    page = api.get("/workers/worker").text
    assert "20 times the usual 100 ms. Try:" in words_of(part_of(page, "state", "</li>"))
    assert "state good" not in part_of(page, "state", "</ul>")
    assert "2 s first token, p95 usually 100 ms" in words_of(page)


def test_a_crash_loop_takes_a_few_entries_of_a_saved_report(api):
    now, loop = time.time(), []
    for start in range(1, 28):
        crash = Incident("oom", f"Tried to allocate {start} MiB", "Free some memory.", number=start)
        for status, incidents in (
            (not_serving(health=Health(HealthState.LOADING)), []),
            (OOM, [crash]),
        ):
            fields = {"time": now - 600 + 10 * len(loop), "interval": 60, "incidents": incidents}
            loop.append(report(len(loop) + 1, status=replace(status, starts=start), **fields))
    api.post(*loop)
    timeline = part_of(api.get("/workers/worker/report").text, "timeline", "</ol>")
    assert timeline.count("<li") <= 6
    assert timeline.count("Free some memory.") == 1
    assert "27 times" in timeline


def test_a_filter_says_how_many_choices_it_leaves_out(api):
    for worker in range(5):
        labels = {f"key-{number}": str(worker) for number in range(50)}
        api.post(report(worker=str(worker), status=serving(labels=labels)))
    assert "and 50 more: use the search" in api.get("/workers").text


def test_a_form_says_why_it_did_something_else_than_was_asked(api):
    api.post(report())
    session, form = admin(api)
    week, hour = (
        session.post(f"{api.url}/silences", {**form, "match": "worker", "seconds": seconds}).text
        for seconds in (604800, 3600)
    )
    assert "so it was kept" not in week
    assert "so it was kept" in hour
    refused = session.post(f"{api.url}/tokens", {**form, "worker": ".."})
    assert refused.status_code == 400
    assert "dots alone" in refused.text
    assert 'action="/tokens"' in refused.text


def test_the_report_can_be_saved(api):
    api.post(report())
    for name, kind in (("report.html", "text/html"), ("report.csv", "text/csv")):
        saved = api.get(f"/{name}?period=1h")
        assert saved.headers["Content-Type"].startswith(kind)
        assert saved.headers["Content-Disposition"].startswith("attachment")
