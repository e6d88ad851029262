"""`enginewatch run -- COMMAND`."""

import os
import shlex
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from agent.reading import markers
from agent.supervisor.engine_output import PATTERN, OutputFiles
from tests.support.logs import tgi_start, tgi_success
from tests.support.programs import is_alive, wait_for

pytestmark = pytest.mark.slow

# Prints what it is sent, so that a test decides when the engine logs.
ECHO = "import sys\nfor line in sys.stdin: print(line, end='', flush=True)"


def engine_logs(sidecar, *lines):
    sidecar.process.stdin.write("".join(f"{line}\n" for line in lines).encode())
    sidecar.process.stdin.flush()


@pytest.fixture
def sidecar(programs):
    sidecar = programs.sidecar("--", sys.executable, "-c", ECHO, stdin=subprocess.PIPE)
    engine_logs(sidecar, *tgi_start())
    sidecar.until_health("ok")
    return sidecar


def test_killing_the_sidecar_leaves_the_engine_and_loses_nothing(sidecar):
    engine, first = sidecar.child("sys.stdin"), sidecar.child("enginewatch sidecar")
    first.kill()
    engine_logs(sidecar, *[tgi_success()] * 500)
    status = sidecar.until(lambda status: status["requests"]["finished"] == 500)
    assert (is_alive(engine), is_alive(first), status["starts"]) == (True, False, 1)


def test_the_engine_outlives_even_its_parent(sidecar):
    engine = sidecar.child("sys.stdin")
    sidecar.kill()
    engine_logs(sidecar, *[tgi_success()] * 2000)
    sidecar.until(lambda status: status["requests"]["finished"] == 2000)
    engine.kill()
    sidecar.says("failed: crash")
    wait_for(lambda: not sidecar.descendants())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_stop_is_passed_on_and_is_no_failure(sidecar, number):
    sidecar.descendants()
    sidecar.process.send_signal(number)
    assert sidecar.process.wait() == 128 + number
    assert "stopped: " in sidecar.stderr
    assert not sidecar.descendants()


@pytest.mark.parametrize(
    ("script", "exit_status", "words"),
    [("exit 3", 3, "status 3"), ("exit 0", 0, "status 0"), ("kill -9 $$", 137, "SIGKILL")],
)
def test_an_exit_that_logged_nothing_reaches_the_server_as_a_failure(
    programs, script, exit_status, words
):
    server = programs.server()
    sidecar = programs.sidecar(
        "--id", "worker", "--control-url", server.url, "--", "sh", "-c", script
    )
    assert sidecar.process.wait() == exit_status
    status = server.get("/api/v1/workers/worker").json()["status"]
    assert (status["health"]["state"], status["errors"], status["starts"]) == (
        "failed",
        {"crash": 1},
        1,
    )
    assert words in status["failure"]["message"]


def test_an_exit_is_reported_though_the_sidecar_died_with_it(sidecar):
    engine = sidecar.child("sys.stdin")
    sidecar.child("enginewatch sidecar").kill()
    engine.kill()
    assert sidecar.process.wait() == 137
    assert "SIGKILL" in sidecar.stderr


def test_output_is_echoed_and_kept_privately_and_tokens_stay_with_us(programs, tmp_path):
    sidecar = programs.sidecar(
        "--", "sh", "-c", "echo out; echo err >&2; echo token=$ENGINEWATCH_TOKEN"
    )
    sidecar.process.wait()
    (kept,) = (tmp_path / "state").glob(PATTERN)
    assert sidecar.stdout == "out\nerr\ntoken=\n"
    assert sidecar.stdout in kept.read_text()
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600


def test_a_reader_that_is_stuck_does_not_block_the_engine(programs):
    script = "yes 'a line of output' | head -c 30000000 | tr -d '\\n'; exit 4"
    sidecar = programs.sidecar("--", "sh", "-c", script, stdout=subprocess.PIPE)
    assert sidecar.process.wait() == 4


def test_the_engine_cannot_forge_its_parent_s_lines(sidecar):
    engine_logs(sidecar, markers.marker(markers.EXIT, 1, False).decode(), tgi_success())
    assert sidecar.until(lambda status: status["requests"]["finished"])["phase"] == "ready"


def test_workers_that_the_engine_leaves_behind_are_ended(programs):
    sidecar = programs.sidecar(
        "--", "sh", "-c", "sleep 600 & echo $!; read line", stdin=subprocess.PIPE
    )
    worker = psutil.Process(int(wait_for(lambda: sidecar.stdout)))
    engine_logs(sidecar, "")
    wait_for(lambda: not is_alive(worker))


# A simulated engine. After one stop signal it finishes its work when the test says so.
DRAINS = """
import os, signal, subprocess, time
worker = subprocess.Popen(["env", "--ignore-signal=INT", "sleep", "600"])
stops = []
for number in (signal.SIGTERM, signal.SIGINT):
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, lambda *_: stops.append(1))
print("serving", flush=True)
while not stops:
    time.sleep(0.01)
print("draining", flush=True)
while not os.path.exists("finish"):
    time.sleep(0.01)
print(f"finished after {len(stops)} signal, worker {worker.poll()}", flush=True)
"""


@pytest.mark.parametrize(
    ("script", "number"),
    [
        ("{}; :", signal.SIGTERM),
        ("{} 2>&1 | tee", signal.SIGTERM),
        ("{} & wait", signal.SIGINT),
        ("(trap - INT; exec env --default-signal=INT {}) & wait", signal.SIGINT),
    ],
)
def test_an_engine_under_a_script_without_exec_finishes_its_work(
    programs, tmp_path, script, number
):
    command = script.format(shlex.join([sys.executable, "-c", DRAINS]))
    sidecar = programs.sidecar(
        *("--", "sh", "-c", command),
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: "serving" in sidecar.stdout)
    wait_for(lambda: any(each.name() == "sleep" for each in sidecar.descendants()))
    sidecar.process.send_signal(number)
    wait_for(lambda: "draining" in sidecar.stdout)
    sidecar.says(r"Waiting up to 300 s for .*python\S* \(process")
    (tmp_path / "finish").touch()
    assert sidecar.process.wait() == 128 + number
    (kept,) = (tmp_path / "state").glob(PATTERN)
    ending = b"finished after 1 signal, worker None\n" + markers.marker(markers.EXIT, -number, True)
    assert kept.read_bytes().endswith(ending)


def test_a_worker_that_ignores_sigterm_is_named_and_killed(programs, tmp_path):
    script = "trap '' TERM; sleep 600 & echo $!; read line; exit 3"
    env = {"ENGINEWATCH_STOP_TIMEOUT": "0.5"}
    sidecar = programs.sidecar("--", "sh", "-c", script, stdin=subprocess.PIPE, env=env)
    worker = psutil.Process(int(wait_for(lambda: sidecar.stdout)))
    sidecar.descendants()
    (kept,) = (tmp_path / "state").glob(PATTERN)
    engine_logs(sidecar, "")
    wait_for(lambda: not is_alive(worker))
    assert kept.read_bytes().endswith(markers.marker(markers.EXIT, 3, False))
    assert sidecar.process.wait() == 3
    assert f"Killing sleep (process {worker.pid})" in sidecar.stderr


def test_a_worker_that_has_left_the_session_is_named_and_spared(programs):
    script = "setsid sh -c 'echo $$; exec sleep 600' & read line"
    sidecar = programs.sidecar("--", "sh", "-c", script, stdin=subprocess.PIPE)
    worker = psutil.Process(int(wait_for(lambda: sidecar.stdout)))
    sidecar.descendants()
    engine_logs(sidecar, "")
    sidecar.process.wait()
    assert (f"(process {worker.pid}) running" in sidecar.stderr, is_alive(worker)) == (True, True)


def test_ctrl_z_does_not_block_the_engine(programs):
    script = "echo up; read line; head -c 1000000 /dev/zero; exit 4"
    # In a process group of its own, as a shell starts it.
    sidecar = programs.sidecar("--", "sh", "-c", script, stdin=subprocess.PIPE, process_group=0)
    wait_for(lambda: sidecar.stdout)
    os.killpg(sidecar.process.pid, signal.SIGTSTP)
    sidecar.says("Ctrl-Z is ignored")
    engine_logs(sidecar, "")
    assert sidecar.process.wait() == 4


def test_files_rotate_at_line_ends_and_old_ones_go(tmp_path):
    files = OutputFiles(tmp_path, file_size=100)
    text = b"".join(b"line %d\n" % number for number in range(200))
    for start in range(0, len(text), 13):
        files.write(text[start : start + 13])
    kept = [path.read_bytes() for path in sorted(tmp_path.glob(PATTERN))]
    assert len(kept) == 4
    assert all(content.endswith(b"\n") for content in kept)
    assert text.endswith(b"".join(kept))
