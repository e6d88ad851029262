"""The manual names what the program has."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from agent.cli.main import build_app
from parsers.registry import BACKENDS

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
CHANGELOG = (ROOT / "CHANGELOG.md").read_text()
MANUAL = {page.stem: page.read_text() for page in (ROOT / "docs").glob("*.md")}


# The pages on which a reader would look for each command's options.
PAGES = {
    "run": ("configuration", "calibration"),
    "doctor": ("configuration", "calibration"),
    "calibrate": ("calibration", "configuration"),
    "bench": ("bench", "calibration", "configuration"),
    "plan": ("capacity", "configuration"),
    "compare": ("bench", "configuration"),
    "gpu": ("hardware", "configuration"),
    "server": (*MANUAL.keys() & {"fleet", "alerts", "server", "dashboard"}, "configuration"),
    "fleet": (*MANUAL.keys() & {"fleet", "dashboard"}, "configuration"),
}
COMMANDS = typer.main.get_command(build_app()).commands


def flags_of(name):
    flags = (flag for option in COMMANDS[name].params for flag in option.opts)
    return {flag for flag in flags if flag.startswith("--")}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_documented_on_its_command_s_page(name):
    text = "".join(MANUAL[page] for page in PAGES.get(name, ["configuration"]))
    assert flags_of(name) - set(re.findall(r"--[a-z0-9-]+", text)) == set()


def test_every_example_command_has_only_options_that_exist():
    text = "\n".join((README, *MANUAL.values(), *(each.help for each in COMMANDS.values())))
    examples = re.findall(rf"enginewatch ({'|'.join(COMMANDS)}) ((?:(?!-- )[^\n`#|])*)", text)
    assert len(examples) > 20
    for name, arguments in examples:
        negated = {flag.replace("--", "--no-") for flag in flags_of(name)}
        assert set(re.findall(r"--[a-z0-9-]+", arguments)) <= flags_of(name) | negated | {"--help"}


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", MANUAL[page], re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = [
        f"{name}: {page}#{anchor}"
        for name, text in {**MANUAL, "README": README, "CHANGELOG": CHANGELOG}.items()
        for page, anchor in re.findall(r"\]\((?:(?:docs/)?([\w-]+)\.md|(?=#))#?([\w-]*)\)", text)
        if page != "CHANGELOG"
        and ((page or name) not in MANUAL or anchor not in anchors(page or name))
    ]
    assert broken == []


def test_the_readme_s_sample_is_what_inspect_prints(programs):
    shown = programs.run("inspect", ROOT / "tests/corpus/vllm/kv-too-small-ray.log").stdout
    assert "\n".join(line.rstrip() for line in shown.splitlines()) in README


def test_every_engine_has_a_row_and_every_page_a_link():
    assert re.findall(r"^\| `([a-z][\w-]+)`", MANUAL["engines"], re.MULTILINE) == list(BACKENDS)
    assert set(re.findall(r"\(docs/([\w-]+)\.md\)", (ROOT / "README.md").read_text())) == set(
        MANUAL
    )


def test_the_troubleshooting_page_is_that_of_the_rules():
    generator = runpy.run_path(str(ROOT / "docs/troubleshooting.py"))
    assert MANUAL["troubleshooting"] == generator["render"](), "Run `make docs`."


def test_the_example_rules_work(programs, tmp_path):
    (tmp_path / "rules.toml").write_text(
        re.search(r"```toml\n(.*?)```", MANUAL["rules"], re.DOTALL)[1]
    )
    log = "plugin: debug build\nplugin: licence expired 3 days ago\n"
    options = ("--backend", "generic", "--rules", tmp_path / "rules.toml")
    assert (
        "expired 3 days ago. Renew it." in programs.run("inspect", "-", *options, input=log).stdout
    )
