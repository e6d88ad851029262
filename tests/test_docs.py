"""The manual names what the program has."""

import re
from pathlib import Path

import pytest

from agent.cli.main import COMMANDS, load_command
from docs import generate

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
README = ROOT / "README.md"
CHANGELOG = ROOT / "CHANGELOG.md"
MANUAL = sorted(DOCS.rglob("*.md"))
FLAG = re.compile(r"--[a-z0-9-]+")


def flags_of(name):
    flags = (flag for option in load_command(name).params for flag in option.opts)
    return {flag for flag in flags if flag.startswith("--")}


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    """The file and the anchor of each link within the repository."""
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path).resolve() if path else page
        yield target, anchor


def broken_links_of(page):
    return [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


def test_every_example_command_has_only_options_that_exist():
    pages = [page.read_text() for page in (README, *MANUAL)]
    text = "\n".join(pages + [load_command(name).help for name in COMMANDS])
    examples = re.findall(rf"enginewatch ({'|'.join(COMMANDS)}) ((?:(?!-- )[^\n`#|])*)", text)
    assert len(examples) > 20
    for name, arguments in examples:
        negated = {flag.replace("--", "--no-") for flag in flags_of(name)}
        assert set(FLAG.findall(arguments)) <= flags_of(name) | negated | {"--help"}


def test_every_link_leads_to_a_file_and_a_heading():
    assert [link for page in (README, CHANGELOG, *MANUAL) for link in broken_links_of(page)] == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(README)}
    assert set(MANUAL) - linked == set()


@pytest.mark.parametrize("name", generate.PAGES)
def test_a_generated_page_is_what_the_code_generates(name):
    committed = (generate.REFERENCE / name).read_text()
    assert committed == generate.PAGES[name](), "Run `make docs`."


def test_the_guide_s_sample_is_what_inspect_prints(programs):
    shown = programs.run("inspect", ROOT / "tests/corpus/vllm/kv-too-small-ray.log").stdout
    sample = "\n".join(line.rstrip() for line in shown.splitlines())
    assert sample in (DOCS / "guides/not-serving.md").read_text()


def test_the_example_rules_work(programs, tmp_path):
    guide = (DOCS / "guides/own-rules.md").read_text()
    rules = tmp_path / "rules.toml"
    rules.write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    log = "plugin: debug build\nplugin: licence expired 3 days ago\n"
    shown = programs.run("inspect", "-", "--backend", "generic", "--rules", rules, input=log).stdout
    assert "expired 3 days ago. Renew it." in shown
