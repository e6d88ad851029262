import json
import shutil

from typer.testing import CliRunner

from agent.cli.main import build_app
from tests.support.logs import each_golden_log, expectation


def lookup(status, path):
    group, _, kind = path.partition(".")
    if group == "errors" and kind:
        return status["errors"].get(kind, 0)
    for key in path.split("."):
        status = None if status is None else status[key]
    return status


def satisfies(value, wanted):
    match wanted:
        case {"one_of": choices}:
            return value in choices
        case {"between": [low, high]}:
            return value is not None and low <= value <= high
    return value == wanted


@each_golden_log
def test_inspect_gives_the_expected_status(log, tmp_path):
    expected = expectation(log)
    # Under another name, so that the file's own cannot hint at the engine.
    copy = shutil.copy(log, tmp_path / "engine.log")
    done = CliRunner().invoke(
        build_app(), ["inspect", str(copy), "--json", *expected.get("args", [])]
    )
    assert getattr(done.exception, "exit_status", done.exit_code) in expected.get("exit", [0])
    status = json.loads(done.stdout)
    wrong = {
        path: (lookup(status, path), wanted)
        for path, wanted in expected["status"].items()
        if not satisfies(lookup(status, path), wanted)
    }
    assert not wrong
    assert [secret for secret in expected["never"] if secret in done.stdout + done.stderr] == []
    failure = status["failure"] or {"message": "", "hint": ""}
    message, hint = failure["message"].lower(), failure["hint"].lower()
    for key, text in (("cause_mentions", message), ("hint_mentions", hint)):
        assert key not in expected or any(word.lower() in text for word in expected[key]), text
    said = json.dumps([status[key] for key in ("failure", "incidents", "advice")]).lower()
    assert any(word.lower() in said for word in expected.get("says_anywhere", [""])), said
    assert [word for word in expected.get("hint_never", []) if word.lower() in hint] == []
