"""The stacks of real processes, by hand and through a sidecar."""

import importlib.util
import json
import os
import subprocess
import sys

import psutil
import pytest

from agent.host.discovery.processes import ProcessTable
from agent.host.ranks import ranks_of
from tests.support import ranks
from tests.support.programs import ENGINEWATCH, lacking, wait_for

START = "(APIServer pid=1) INFO 03-04 10:00:00 [api.py:1] non-default args: {'model': 'acme/chat'}"


def start_ranks(programs, fault, **options):
    if importlib.util.find_spec("torch") is None:
        lacking("needs torch: install the gpu extra")
    store = programs.folder / "store"
    return programs.start(sys.executable, ranks.__file__, fault, store, **options)


def rank_process(launcher, rank):
    (found,) = (p for p in launcher.descendants() if p.environ().get("RANK") == str(rank))
    return found


def stacks_when(programs, pid, condition):
    seen = []

    def read():
        seen.append(json.loads(programs.run("stacks", "--pid", pid, "--json").stdout))
        return condition(seen[-1]) and seen[-1]

    return wait_for(read, explain=lambda: seen[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words", "waiting_in"),
    [
        ("never joins", "Rank 2 is blocked in read_settings (ranks.py:", "init_process_group"),
        ("spins", "Rank 2 is using a CPU without moving on in find_best_plan", "all_reduce"),
        ("stopped", "Rank 2 is stopped in run_rank", "all_reduce"),
    ],
)
def test_the_rank_that_real_gloo_ranks_wait_for_is_named(programs, fault, words, waiting_in):
    launcher = start_ranks(programs, fault)
    wait_for(lambda: launcher.stderr.count("placed") == 4)
    odd = rank_process(launcher, 2)
    if fault == "stopped":
        odd.suspend()
    ending = f"Ranks 0, 1 and 3 wait for it in {waiting_in}."
    pid = launcher.process.pid
    hang = stacks_when(programs, pid, lambda hang: hang["summary"].endswith(ending))
    assert hang["summary"].startswith(words)
    assert hang["suspects"] == [odd.pid]
    assert [group["ranks"] for group in hang["groups"][:2]] == [[2], [0, 1, 3]]
    assert ranks.SECRET not in json.dumps(hang)


@pytest.mark.slow
def test_a_sidecar_names_the_rank_of_a_stuck_start_and_forgets_it_afterwards(programs):
    log = programs.folder / "engine.log"
    with log.open("ab") as output:
        launcher = start_ranks(programs, "reads", stdout=output)
        wait_for(lambda: launcher.stderr.count("placed") == 4)
        output.write(f"{START}\n".encode())
    sidecar = programs.sidecar("--log", log, "--backend", "vllm", "--stuck-after", 4)
    status = sidecar.until(lambda status: status["hang"])
    assert status["health"]["state"] == "stuck"
    assert status["hang"]["suspects"] == [rank_process(launcher, 2).pid]
    assert "Rank 2 is blocked reading a file in load_weights" in status["health"]["reason"]
    assert "network mount" in status["health_hint"]
    assert "load_weights (ranks.py:" in programs.run("status", "--agent-url", sidecar.url).stdout
    with log.open("a") as output:
        output.write("INFO:     Application startup complete.\n")
    assert sidecar.until_health("ok")["hang"] is None


@pytest.mark.slow
def test_an_engine_that_the_sidecar_started_is_read_without_the_sidecar(programs):
    script = programs.folder / "engine.py"
    script.write_text("import time\ndef warm_up():\n    time.sleep(600)\nwarm_up()\n")
    sidecar = programs.sidecar(
        "--stuck-after", 2, "--backend", "vllm", "--", sys.executable, script
    )
    hang = sidecar.until(lambda status: status["hang"])["hang"]
    assert hang["summary"].endswith("is blocked in warm_up (engine.py:3).")
    assert len(hang["groups"]) == 1


@pytest.mark.slow
def test_without_the_right_to_trace_the_states_are_shown_with_what_would_give_more(programs):
    untraceable = "import ctypes, os, signal; ctypes.CDLL(None).prctl(4, 0); os.kill(os.getpid(), signal.SIGSTOP)"
    # Root may trace any process, unless it gives up that capability.
    without = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 else []
    engine = psutil.Process(programs.start(sys.executable, "-c", untraceable).process.pid)
    wait_for(lambda: engine.status() == psutil.STATUS_STOPPED)
    command = [*without, ENGINEWATCH, "stacks", "--pid", str(engine.pid), "--json"]
    hang = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert hang["summary"] == f"Process {engine.pid} is stopped."
    assert "CAP_SYS_PTRACE" in hang["note"]


@pytest.mark.parametrize(
    ("titles", "expected"),
    [
        (["VLLM::Worker_TP1", "VLLM::Worker_TP0", "VLLM::EngineCore_DP0"], [1, 0, None]),
        (["VLLM::Worker_PP1_TP0", "VLLM::Worker_PP0_TP1", "VLLM::Worker_PP0_TP0"], [2, 1, 0]),
        (["sglang::scheduler_DP1_TP5_EP5", "sglang::detokenizer"], [5, None]),
        (["train --local-rank=3", "server --max-lora-rank 64"], [3, None]),
    ],
)
def test_a_rank_is_read_from_the_title(programs, titles, expected):
    pids = [programs.start(title, 60, executable="sleep").process.pid for title in titles]
    found = ranks_of(pids, ProcessTable())
    assert [found.get(pid) for pid in pids] == expected


def test_a_process_that_does_not_exist_is_an_error(programs):
    done = programs.run("stacks", "--pid", 2**22 + 1)
    assert done.returncode == 2
    assert "There is no process" in done.stderr


@pytest.mark.slow
def test_a_start_that_compiles_is_called_slow_but_working(programs):
    script = programs.folder / "cpp_extension.py"
    script.write_text("def build():\n    while True:\n        pass\nbuild()\n")
    sidecar = programs.sidecar(
        "--stuck-after", 2, "--backend", "vllm", "--", sys.executable, script
    )
    status = sidecar.until(lambda status: "compil" in (status["health"]["reason"] or ""))
    assert (status["hang"] is None) == (status["health"]["state"] == "loading")
    assert status["health"]["reason"].startswith("slow but working. Process")
