"""Discovery of simulated engines, in real processes and namespaces."""

import json
import os
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from agent.errors import UsageError
from agent.host.discovery import processes
from agent.host.discovery.roots import engine_roots
from agent.host.discovery.scan import ROOT_VARIABLE, Discovery
from tests.support.programs import ENGINEWATCH, free_port, lacking, outside_program, wait_for

ID = "0123456789abcdef" * 4


@pytest.fixture
def start(programs, vllm, tmp_path):
    """`shell` has {} where the engine's command goes."""

    def start(*arguments, listen="", shell="exec {}", env=None, **options):
        ready = tmp_path / f"ready-{len(programs.started)}"
        script = shell.format(shlex.join([*vllm, *map(str, arguments)]))
        env = {"LISTEN": listen, "READY": str(ready), **(env or {})}
        running = programs.start("sh", "-c", script, env=env, cwd=tmp_path, **options)
        wait_for(ready.exists, explain=lambda: running.stderr)
        return running

    return start


def only(discovery=None):
    (engine,) = (discovery or Discovery()).scan()
    return engine


@pytest.fixture
def control_group(monkeypatch):
    """Simulates the control group of every process that the test has started."""

    def put_in(group):
        def groups(pid):
            return [group if pid in processes.ProcessTable().tree(os.getpid())[1:] else "/"]

        monkeypatch.setattr(processes, "control_groups", groups)

    return put_in


def test_the_url_is_that_of_the_api_and_no_secret_is_printed(start, programs):
    port = free_port()
    options = ("--port", port, "--api-key", "s3cr3t", "--host", "127.0.0.2", "--ssl-certfile=c")
    engine = start(*options, listen=f"127.0.0.1:0 127.0.0.2:{port}", shell="exec {} > a.log 2>&1")
    text, document = programs.run("discover"), programs.run("discover", "--json")
    (found,) = json.loads(document.stdout)["engines"]
    url, log = f"https://127.0.0.2:{port}", str(programs.folder / "a.log")
    assert list(found.values())[:5] == [
        engine.process.pid,
        "vllm",
        url,
        log,
        f"vllm-127.0.0.2-{port}",
    ]
    assert f"enginewatch run --log {log} --engine-url {url}" in text.stdout
    assert "s3cr3t" not in text.stdout + text.stderr + document.stdout + document.stderr


def test_another_program_on_its_port_is_not_its_url_and_is_never_contacted(start):
    with socket.create_server(("127.0.0.1", 0)) as other:
        start("--port", port := other.getsockname()[1], listen="127.0.0.1:0")
        engine = only()
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert (engine.id, engine.url, "yet" in engine.url_problem) == (f"vllm-{port}", None, True)


def test_a_port_from_a_configuration_file(start):
    ports = [free_port(), free_port()]
    for number, port in enumerate(ports):
        start("--config", f"{number}.yaml", listen=f"127.0.0.1:{port}")
    start("--config", "unclear.yaml", listen="127.0.0.1:0 127.0.0.1:0")
    engines = Discovery().scan()
    assert [each.url for each in engines] == [*(f"http://127.0.0.1:{n}" for n in ports), None]
    assert not any("pid" in each.id for each in engines)


def test_ids_are_distinct_even_for_one_command(start):
    first, second = start(), start()
    assert [each.id for each in Discovery().scan()] == [
        "vllm-8000",
        f"vllm-8000-pid{second.process.pid}",
    ]
    first.end()
    wait_for(lambda: [each.id for each in Discovery().scan()] == ["vllm-8000"])


def test_the_root_limits_it_and_a_pid_selects_one(start, monkeypatch, programs):
    wrapper, other = start(shell="{}; :"), start("--port", 1)
    engine, worker = sorted(each.pid for each in wrapper.descendants())
    for pid in (wrapper.process.pid, engine, worker):
        assert Discovery().engine_of(pid).id == "vllm-8000"
    idle = programs.start("sleep", 600).process.pid
    for pid, words in ((os.getpid(), "several"), (idle, "not a known"), (2**30, "no process")):
        with pytest.raises(UsageError, match=words):
            Discovery().engine_of(pid)
    monkeypatch.setenv(ROOT_VARIABLE, str(other.process.pid))
    assert only().pid == other.process.pid
    monkeypatch.setenv(ROOT_VARIABLE, str(2**30))
    assert Discovery().scan() == []
    monkeypatch.setenv(ROOT_VARIABLE, "all")
    with pytest.raises(UsageError, match="must be a process id"):
        Discovery()


@pytest.mark.parametrize(
    ("shell", "logs", "problem"),
    [
        ("{} > out.log 2> err.log", ["err.log", "out.log"], None),
        ("{} 2>&1 | tee a.log > /dev/null", ["a.log"], None),
        ("{} 2>&1 | cat > a.log", ["a.log"], None),
        ("{} 2>&1 | sort", [], "a pipe"),
        ("{} > /dev/null 2>&1", [], "discarded"),
        ("exec > a.log 2>&1; rm a.log; {}", [], "deleted"),
    ],
)
def test_where_its_output_goes(start, tmp_path, shell, logs, problem):
    start(shell=shell)
    expected = tuple(str(tmp_path / name) for name in logs)
    engine = wait_for(lambda: (found := only()).logs == expected and found)
    assert engine.log == next(iter(expected), None)
    assert problem in engine.log_problem if problem else engine.log_problem is None


@pytest.mark.parametrize("is_journal", [True, False])
def test_the_journal_of_its_unit(start, control_group, is_journal):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stat = os.fstat((theirs if is_journal else ours).fileno())
        start(stdout=theirs, stderr=theirs, env={"JOURNAL_STREAM": f"{stat.st_dev}:{stat.st_ino}"})
        control_group("/system.slice/vllm.service")
        engine = only()
    assert (engine.log, engine.journal) == (None, "vllm.service" if is_journal else None)


def test_a_docker_container_s_log_is_not_that_of_an_engine_under_docker_exec(
    start, control_group, tmp_path
):
    (folder := tmp_path / "data/containers" / ID).mkdir(parents=True)
    (tmp_path / "etc/docker").mkdir(parents=True)
    (tmp_path / "etc/docker/daemon.json").write_text('{"data-root": "/data"}')
    (folder / "config.v2.json").write_text('{"Name": "/chat"}')
    (log := folder / f"{ID}-json.log").touch()
    for port in (1, 2):
        start("--port", port, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    control_group(f"/system.slice/docker-{ID}.scope")
    found = [(each.id, each.log) for each in Discovery(tmp_path).scan()]
    assert found == [("vllm-chat-1", str(log)), ("vllm-chat-2", None)]


def test_a_pod_s_log_is_followed_through_restarts(start, control_group, tmp_path):
    (folder := tmp_path / "var/log/pods/prod_chat-0_1234/engine").mkdir(parents=True)
    (links := tmp_path / "var/log/containers").mkdir()
    (log := folder / "3.log").touch()
    (links / f"chat-0_prod_engine-{ID}.log").symlink_to(log)
    start(shell="{}; :", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    control_group(f"/kubepods/pod1234/{ID}")
    engine = only(Discovery(tmp_path))
    assert (engine.id, engine.log) == ("vllm-prod_chat-0_engine-8000", str(log))
    assert engine.logs == (f"{folder}/*.log",)


def test_an_engine_that_we_supervise_is_marked(programs, vllm, tmp_path):
    programs.sidecar("--", *vllm, env={"READY": str(ready := tmp_path / "ready")})
    wait_for(ready.exists)
    assert only().supervised


def test_another_user_s_engine_needs_two_capabilities(start, tmp_path):
    if os.geteuid():
        pytest.skip("only root can become another user")
    start("--port", port := free_port(), listen=f"127.0.0.1:{port}", shell="umask 77; {} >a 2>&1")
    capabilities = "+sys_ptrace,+dac_read_search"
    setpriv = ["setpriv", "--reuid=65534", f"--inh-caps={capabilities}"]
    command = [*setpriv, f"--ambient-caps={capabilities}", ENGINEWATCH, "discover", "--json"]
    (seen,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["engines"]
    assert (seen["url"], seen["log"]) == (f"http://127.0.0.1:{port}", str(tmp_path / "a"))
    os.seteuid(65534)
    try:
        engine = only()
    finally:
        os.seteuid(0)
    assert (engine.url, engine.log, "another user" in engine.log_problem) == (None, None, True)


@pytest.fixture
def namespaces():
    outside_program("ip", "IP", "apt-get install iproute2")
    if subprocess.run(["unshare", "-rnm", "true"]).returncode:
        lacking("needs user, network and mount namespaces")


def test_a_file_in_a_volume_is_named_as_we_see_it(start, tmp_path, namespaces):
    for name in ("a volume", "inside"):
        (tmp_path / name).mkdir()
    (tmp_path / "inside/a.log").touch()  # another file, which has the name that the engine uses
    inner = "mount --bind 'a volume' inside && exec {} > inside/a.log 2>&1"
    start(shell=f'exec unshare -rm sh -c "{inner}"')
    assert only().log == str(tmp_path / "a volume/a.log")


@pytest.mark.parametrize(
    ("bound", "is_linked", "link", "gateway", "url"),
    [
        ("0.0.0.0", True, "v0", 1, "http://192.0.2.2:8000"),
        ("127.0.0.1", True, "v0", 1, None),
        ("0.0.0.0", False, "v0", 1, None),
        ("0.0.0.0", True, "ovn-k8s-mp0", 9, "http://192.0.2.2:8000"),
        ("0.0.0.0", True, "eth0", 9, None),
    ],
)
def test_another_network_namespace(
    programs, vllm, tmp_path, namespaces, bound, is_linked, link, gateway, url
):
    """Both namespaces are the test's own, so no address here reaches anything else."""
    script = "ip link set lo up && echo up >&2 && exec sleep 600"

    def inside(holder):
        return ["nsenter", "-U", "-n", "--preserve-credentials", "-t", str(holder.process.pid)]

    (host := programs.start("unshare", "-rn", "sh", "-c", script)).says("up")
    (container := programs.start(*inside(host), "unshare", "-n", "sh", "-c", script)).says("up")
    # Unlinked, the container has the same address, but nothing leads to it.
    peer = f"netns {container.process.pid}" * is_linked
    for holder, commands in (
        (host, f"link add name {link} type veth peer name v1 {peer}"),
        (host, f"addr add 192.0.2.1/24 dev {link}\nlink set {link} up"),
        (container, "" if is_linked else "link add name v1 type veth peer name v2"),
        (
            container,
            f"addr add 192.0.2.2/24 dev v1\nlink set v1 up\nroute add default via 192.0.2.{gateway}",
        ),
    ):
        subprocess.run([*inside(holder), "ip", "-b", "-"], input=commands, text=True, check=True)
    env = {"LISTEN": f"{bound}:8000", "READY": str(ready := tmp_path / "ready")}
    programs.start(*inside(container), *vllm, env=env)
    wait_for(ready.exists)
    done = subprocess.run(
        [*inside(host), ENGINEWATCH, "discover", "--json"], capture_output=True, check=True
    )
    (engine,) = json.loads(done.stdout)["engines"]
    assert engine["url"] == url
    assert url or "another network namespace" in engine["url_problem"]


@pytest.mark.parametrize(
    ("driver", "journal", "log"),
    [
        ("journald", "CONTAINER_NAME=chat", None),
        ("k8s-file:$PWD/written.log", None, "written.log"),
        ("k8s-file:$PWD/other.log", None, None),
        ("none", None, None),
    ],
)
def test_podman_s_monitor_names_the_container_and_a_log_that_it_writes(
    start, monkeypatch, tmp_path, driver, journal, log
):
    (conmon := tmp_path / "conmon").symlink_to(shutil.which("sh"))
    (tmp_path / "other.log").touch()
    shell = f'exec {conmon} -c "{{}}; :" -n chat -l {driver} 3> written.log'
    monitor = start(shell=shell, stdout=subprocess.PIPE, stderr=subprocess.PIPE).process.pid

    def groups(pid):
        is_inside = pid in processes.ProcessTable().tree(monitor)[1:]
        return [f"/machine.slice/libpod-{ID}.scope/container" if is_inside else "/"]

    monkeypatch.setattr(processes, "control_groups", groups)
    engine = only(Discovery(tmp_path))
    assert engine.journal == journal
    assert engine.log == (log and str(tmp_path / log))
    assert engine.id == "vllm-chat-8000"


def test_the_process_of_pid_is_a_root_before_it_listens_and_a_later_one_with_its_id_is_not(start):
    start()
    engine = only()
    assert engine_roots(None, [], None, (engine.pid, engine.started_at)) == [engine.pid]
    assert engine_roots(None, [], None, (engine.pid, engine.started_at - 60)) == []


@pytest.mark.parametrize("port", [8080, 9931])
def test_llama_cpp_s_default_port_depends_on_its_version(
    programs, vllm, tmp_path, namespaces, port
):
    (llama := tmp_path / "llama").write_text(Path(vllm[2]).read_text())
    engine = shlex.join([*vllm[:2], str(llama), "serve"])
    script = f"ip link set lo up; {engine} & until [ -e ready ]; do sleep 0.05; done; {ENGINEWATCH} discover --json >&2"
    env = {"LISTEN": f"127.0.0.1:{port}", "READY": "ready"}
    shell = programs.start("unshare", "-rn", "sh", "-c", f"{script}; wait", env=env, cwd=tmp_path)
    (found,) = json.loads(shell.says(r"(?s)\{.*\n\}")[0])["engines"]
    assert found["id"] == f"llamacpp-{port}"
    assert found["url"] == f"http://127.0.0.1:{port}"
