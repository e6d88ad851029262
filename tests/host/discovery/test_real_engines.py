"""Discovery of two real llama-servers and a real Ollama."""

import json
import subprocess

import psutil

from agent.host.discovery.scan import Discovery
from agent.host.machine import server_on, writes_to
from tests.support.programs import free_port, http, outside_program, wait_for


def test_each_is_found_with_its_url_and_log_and_keeps_its_id(programs, tiny_model, tmp_path):
    llama = outside_program("llama-server", "LLAMA_SERVER", "install conda-forge's llama.cpp")
    ollama = outside_program("ollama", "OLLAMA", "install conda-forge's ollama")
    ports = [free_port() for _ in range(3)]
    options = ["-m", tiny_model, *"--host 127.0.0.1 --offline -t 1 -c 256 --api-key s3cr3t".split()]
    home = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{ports[2]}", "OLLAMA_NO_CLOUD": "1"}
    engines = [
        ("llamacpp", [llama, *options, "--port", ports[0]], {}),
        ("llamacpp", [llama, *options], {"LLAMA_ARG_PORT": str(ports[1])}),
        ("ollama", [ollama, "serve"], home),
    ]

    def start(number):
        _, command, env = engines[number]
        with (tmp_path / f"{number}.log").open("a") as log:
            running = programs.start(*command, env=env, stdout=log, stderr=subprocess.STDOUT)
        path = "/" if number == 2 else "/health"
        wait_for(lambda: http.get(f"http://127.0.0.1:{ports[number]}{path}").ok)
        return running

    running = [start(number) for number in range(3)]
    output = programs.run("discover", "--json").stdout
    found = json.loads(output)["engines"]
    assert [(each["pid"], each["backend"], each["url"], each["log"]) for each in found] == [
        (
            running[n].process.pid,
            engines[n][0],
            f"http://127.0.0.1:{ports[n]}",
            f"{tmp_path}/{n}.log",
        )
        for n in range(3)
    ]
    assert ("s3cr3t" in output, len({each["id"] for each in found})) == (False, 3)
    server = server_on(ports[0]).process
    assert server == psutil.Process(found[0]["pid"])
    assert [writes_to(server, tmp_path / f"{n}.log") for n in range(3)] == [True, False, False]

    running[0].end()
    restarted = start(0).process.pid
    assert [(each.id, each.pid) for each in Discovery().scan()] == [
        *((each["id"], each["pid"]) for each in found[1:]),
        (found[0]["id"], restarted),
    ]
