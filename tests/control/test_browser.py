"""The dashboard in real Chromium."""

import re
import signal

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from tests.control.reports import (
    DEGRADED,
    OOM,
    post_of,
    report,
    serving,
    traffic,
)
from tests.support.logs import append, tgi_start
from tests.support.programs import ADMIN_TOKEN, PATIENCE, TOKEN, bearer, http, outside_program

pytestmark = pytest.mark.slow

SCRIPT = "<script>window.ran = true</script>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page():
    chromium = outside_program("chromium", "CHROMIUM", "apt-get install chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        problems = []
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda said: "Security Policy" in said.text and problems.append(said.text)
        )
        yield page
        assert problems == []


def post(server, *reports):
    http.post(f"{server.url}/api/v1/reports", json=post_of(*reports), headers=bearer(TOKEN))


@pytest.fixture
def server(programs):
    server = programs.server()
    rates = {"gpu-1": 1000, "gpu-2": 1000, "gpu-117": 610}
    reports = [
        report(worker=name, interval=600, status=serving(rate, labels={"rack": name[4]}))
        for name, rate in rates.items()
    ]
    post(server, *reports)
    return server


def test_sign_in_filter_and_open_a_worker_by_keyboard(page, server):
    page.goto(f"{server.url}/?label=rack%3D1")
    for token in ("wrong", ADMIN_TOKEN):
        page.get_by_label("admin token").fill(token)
        with page.expect_navigation():
            page.keyboard.press("Enter")
    rows = page.locator("#table tbody tr")
    expect(rows).to_have_count(2)
    page.keyboard.press("/")
    page.keyboard.type("117")
    expect(rows).to_have_count(1)
    expect(page).to_have_url(re.compile(r"\?q=117&label=rack%3D1$"))
    rows.get_by_role("link", name="gpu-117").focus()
    # The focus must outlast a refresh.
    page.evaluate("new Promise(done => addEventListener('updated', () => done()))")
    page.keyboard.press("Enter")
    expect(page.get_by_text("gpu-117 gives 61% of its 2 twins")).to_be_visible()
    expect(page.locator("#curve .scatterlayer .trace")).to_have_count(3)


def test_a_crash_appears_live_and_its_script_tag_is_text(page, programs, tmp_path):
    server, log = programs.server(), tmp_path / "engine.log"
    page.goto(f"{server.url}/?token={ADMIN_TOKEN}")
    expect(page.get_by_text(f"--control-url {server.url}")).to_be_visible()
    assert ADMIN_TOKEN not in page.url
    page.evaluate("window.sameDocument = true")
    append(log, tgi_start()[:1])
    programs.sidecar("--log", log, "--id", "worker", "--control-url", server.url)
    expect(page.locator("#table")).to_contain_text("loading")
    append(log, [f"Error: ArgumentValidation({SCRIPT})"])
    expect(page.locator("#need-action")).to_contain_text(SCRIPT)
    assert page.evaluate("[window.sameDocument, window.ran]") == [True, None]
    page.locator("#need-action").get_by_role("link", name="worker").click()
    expect(page.get_by_label("Evidence")).to_contain_text(SCRIPT)
    assert page.evaluate("window.ran") is None
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_managing_the_fleet(page, server):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{server.url}/manage?token={ADMIN_TOKEN}")
    page.get_by_role("button", name="Pause calibration").click()
    expect(page.get_by_role("button", name="Resume calibration")).to_be_visible()
    for match, button in (("RACK=1", "Silence"), ("rack=1", "Try again")):
        page.get_by_label("Workers").fill(match)
        page.get_by_role("button", name=button).click()
    expect(page.locator("#silences")).to_contain_text("Matches gpu-1 gpu-117")
    page.get_by_label("Worker's id").fill("new-worker")
    page.get_by_role("button", name="Issue a token").click()
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()").strip().endswith("--id new-worker")
    page.reload()
    page.get_by_role("link", name="Revoke…").click()
    assert len(server.get("/api/v1/tokens").json()["tokens"]) == 1
    page.get_by_role("button", name="Revoke").click()
    expect(page.locator("#tokens li")).to_have_count(0)
    page.goto(f"{server.url}/workers/gpu-2")
    page.get_by_role("button", name="Recalibrate").click()
    expect(page.locator("#remark-recalibration")).to_contain_text("waiting")
    page.get_by_role("link", name="Retire…").click()
    page.get_by_role("button", name="Retire").click()
    expect(page.get_by_role("button", name="Restore")).to_be_visible()
    assert len(server.get("/api/v1/workers").json()["workers"]) == 2


def test_a_selection_outlasts_updates_and_holds_none_back(page, server):
    page.goto(f"{server.url}/?token={ADMIN_TOKEN}")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#row-gpu-117 a'))")
    post(server, report(2, worker="gpu-2", interval=600, status=OOM))
    expect(page.locator("#table tbody tr").first).to_contain_text(re.compile(r"gpu-2\s*failed"))
    assert page.evaluate("getSelection().toString()") == "gpu-117"


def test_a_page_that_cannot_update_says_so_in_view_and_recovers(page, server):
    page.set_viewport_size({"width": 1280, "height": 300})
    page.goto(f"{server.url}/?token={ADMIN_TOKEN}")
    page.locator("#csv").scroll_into_view_if_needed()
    # A server that hangs gives no error to react to.
    server.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    server.process.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_sorting_keeps_the_document_the_focus_and_a_new_filter(page, server):
    page.goto(f"{server.url}/?token={ADMIN_TOKEN}")
    page.evaluate("window.sameDocument = true")
    page.get_by_label("Search workers").fill("gpu")
    ids = page.locator("#table tbody td:first-child > a:first-child")
    page.locator("#sort-id").focus()
    for order in (["gpu-1", "gpu-2", "gpu-117"], ["gpu-117", "gpu-2", "gpu-1"]):
        page.keyboard.press("Enter")
        expect(ids).to_have_text(order)
    expect(page).to_have_url(re.compile(r"\?q=gpu&sort=-id$"))
    assert page.evaluate("[window.sameDocument, document.activeElement.id]") == [True, "sort-id"]


def test_a_zoom_and_a_legend_click_outlast_an_update(page, server):
    def status(rate):
        return serving(1000, last_minute=traffic(rate, failed=1))

    def minutes_shown(name):
        low, high = page.evaluate(
            f"document.getElementById('chart-{name}')._fullLayout.xaxis.range.map(each => Date.parse(each.replace(' ', 'T') + 'Z'))"
        )
        return (high - low) / 60_000

    post(server, report(2, worker="gpu-1", interval=600, status=status(2)))
    page.goto(f"{server.url}/workers/gpu-1?period=1h&token={ADMIN_TOKEN}")
    chart = page.locator("#chart-requests_per_second")
    chart.locator(".legendtoggle").last.click()
    page.wait_for_function(
        "chart => chart._fullData[1].visible === 'legendonly'", arg=chart.element_handle()
    )
    area = chart.locator(".nsewdrag[data-subplot=xy]").bounding_box()
    page.mouse.move(area["x"] + area["width"] * 0.5, area["y"] + 60)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * 0.75, area["y"] + 60, steps=3)
    page.mouse.up()
    expect(page.locator("#reset-zoom")).to_be_visible()
    post(server, report(3, worker="gpu-1", interval=600, status=status(7)))
    page.wait_for_function("chart => chart.data[0].y.includes(7)", arg=chart.element_handle())
    assert chart.evaluate("chart => chart._fullData[1].visible") == "legendonly"
    assert [minutes_shown("requests_per_second"), minutes_shown("ttft")] == pytest.approx(
        [15, 15], abs=1
    )
    page.locator("#reset-zoom").click()
    page.wait_for_function("chart => chart.drawn.endsWith('null')", arg=chart.element_handle())
    assert [minutes_shown("requests_per_second"), minutes_shown("ttft")] == [61, 61]
    page.get_by_role("link", name="24h").click()
    expect(
        page.get_by_label("Requests per second over the last 24h").locator(".legend")
    ).to_be_visible()
    assert minutes_shown("requests_per_second") == 24 * 60 + 1


def test_a_saved_report_needs_no_server_and_holds_no_secret(page, server, tmp_path):
    page.goto(f"{server.url}/workers/gpu-117?token={ADMIN_TOKEN}")
    csrf = page.locator("[name=csrf]").first.get_attribute("value")
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as a report").click()
    download.value.save_as(path := tmp_path / "report.html")
    page.context.set_offline(True)
    page.goto(path.as_uri())
    expect(page.locator("#curve .scatterlayer .trace")).to_have_count(3)
    expect(page.get_by_label("Evidence")).to_contain_text("610 output tokens/s, against 1,000")
    expect(page.locator("form, a[href], button:visible")).to_have_count(0)
    assert [each for each in (csrf, ADMIN_TOKEN, TOKEN) if each in path.read_text()] == []


def test_dark_on_a_phone_and_on_a_small_laptop(page, server):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    status = replace(
        DEGRADED,
        labels={"note": "x" * 200},
        model="/models/meta-llama/Llama-3.3-70B-Instruct-AWQ-v2",
        recent=traffic(12.3, 0.123, seconds=300, error_ratio=0.12),
    )
    post(
        server, report(worker="inference-us-east-1-pool-b-7d9f8-xk2lp", interval=600, status=status)
    )
    silence = {"match": "note=" + "x" * 200, "seconds": 600, "comment": "y" * 200}
    http.post(f"{server.url}/api/v1/silences", json=silence, headers=bearer(ADMIN_TOKEN))
    page.set_viewport_size({"width": 1280, "height": 740})
    page.goto(f"{server.url}/?token={ADMIN_TOKEN}")
    cut = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.outerHTML.slice(0, 80))"
    assert page.locator("#table, #models, td").evaluate_all(cut) == []
    page.set_viewport_size({"width": 800, "height": 740})
    page.locator("#table").evaluate("table => table.scrollTo(9999, 0)")
    assert page.locator("#row-gpu-1 a").first.bounding_box()["x"] > 0
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.locator("#table, #models, td").evaluate_all(cut) == []
    light = background()
    page.get_by_label("Switch between light and dark").click()
    worker = "/workers/inference-us-east-1-pool-b-7d9f8-xk2lp"
    for path in ("/", worker, "/workers/gpu-117", "/model?name=chat", "/incidents", "/manage"):
        page.goto(server.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert path == path
        assert background() != light
        if path == worker:
            assert page.locator("#recent-latency .scroll").evaluate_all(cut) == []
    end = page.get_by_role("button", name="End").bounding_box()
    assert end["x"] + end["width"] <= 360


def test_bench_s_report_draws_its_charts_without_the_network(page, programs, servers, tmp_path):
    options = ("--concurrency", "1,2", "--requests", 2, "--html", tmp_path / "report.html")
    programs.run("bench", "--engine-url", servers.simulated("vllm").url, *options)
    page.context.set_offline(True)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#chart-1 .point")).to_have_count(2)
