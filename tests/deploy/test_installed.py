"""Installed as users do, into a fresh environment outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.logs import append, tgi_start, tgi_success
from tests.support.programs import Server, bearer, http, wait_for

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("CI"), reason="downloads packages; set CI=true to run it"
    ),
    pytest.mark.timeout(600),
]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the tree as it is now, committed or not."""
    git = ("git", "-c", "user.name=test", "-c", "user.email=", f"--git-dir={folder}/source.git")
    run(*git, "init", "--bare")
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "commit", "--no-gpg-sign", "--message=test")
    return f"git+file://{folder}/source.git"


@pytest.mark.slow
def test_inspect_run_bench_and_the_dashboard(programs, servers, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    pip = (sys.executable, "-m", "pip", "--python", tmp_path / "env")
    program, log = tmp_path / "env/bin/enginewatch", tmp_path / "engine.log"
    append(log, [*tgi_start(), tgi_success()])
    for source in (git_url, wheel):
        run(*pip, "uninstall", "--yes", "enginewatch")
        run(*pip, "install", "--no-compile", source(tmp_path))
        inspected = json.loads(run(program, "inspect", log, "--json", cwd=tmp_path))
        assert inspected["requests"]["finished"] == 1
    assert "torch" not in run(*pip, "freeze")
    url = servers.simulated("vllm").url
    run(
        program,
        "bench",
        "--engine-url",
        url,
        "--requests",
        1,
        "--html",
        "report.html",
        cwd=tmp_path,
    )

    server = programs.start(program, "server", "--listen", "127.0.0.1:0", cwd=tmp_path, kind=Server)
    admin = bearer(server.generated_admin_token)
    token = server.generated_report_token
    options = (
        "--id",
        "gpu-1",
        "--engine-url",
        "none",
        "--listen",
        "127.0.0.1:0",
        "--control-url",
        server.url,
    )
    programs.start(
        program, "run", "--log", log, *options, env={"ENGINEWATCH_TOKEN": token}, cwd=tmp_path
    )
    wait_for(lambda: "acme/chat" in http.get(server.url, headers=admin).text)
    for path in ("/workers/gpu-1", "/static/style.css", "/static/plotly.js"):
        assert http.get(server.url + path, headers=admin).ok
