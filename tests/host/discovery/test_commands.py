import os

import pytest

from agent.host.discovery.commands import binding_of, recognise
from agent.host.discovery.containers import container_id, system_unit

ID = "0123456789abcdef" * 4


@pytest.mark.parametrize(
    ("line", "environment", "backend", "port"),
    [
        ("/opt/bin/llama-server -m m.gguf", {}, "llamacpp", 9931),
        ("llama serve -hf acme/chat", {}, "llamacpp", 9931),
        ("llama server --port 81", {}, "llamacpp", 81),
        ("llama-server", {"LLAMA_ARG_PORT": "81"}, "llamacpp", 81),
        ("llama-server --port 1 --port=2", {"LLAMA_ARG_PORT": "81"}, "llamacpp", 2),
        ("llama-server --port 0", {}, "llamacpp", None),
        ("ollama serve", {}, "ollama", 11434),
        ("ollama serve", {"OLLAMA_HOST": "0.0.0.0"}, "ollama", 11434),
        ("ollama serve", {"OLLAMA_HOST": "http://[::1]:99"}, "ollama", 99),
        ("ollama serve", {"OLLAMA_HOST": "[broken"}, "ollama", 11434),
        ("/env/bin/python3.12 /env/bin/vllm serve m", {"PORT": "1"}, "vllm", 8000),
        ("python -X dev -um vllm.entrypoints.openai.api_server --port 9", {}, "vllm", 9),
        ("vllm serve --config a.yaml", {}, "vllm", None),
        ("python3 -m sglang.launch_server", {}, "sglang", 30000),
        ("text-generation-launcher", {"PORT": "80"}, "tgi", 80),
        ("text-generation-launcher -p 81", {}, "tgi", 81),
        ("python -m rtp_llm.start_server", {"START_PORT": "26000"}, "rtp-llm", 26000),
        ("python -m mlc_llm serve m", {}, "mlc-llm", 8000),
        ("python3 /usr/bin/trtllm-serve m --config a.yaml", {}, "trtllm", 8000),
        ("trtllm-serve serve m --port 81", {}, "trtllm", 81),
        ("tritonserver --grpc-port=82 --http-port=81", {}, "triton", 81),
        ("text-embeddings-router-80 --json-output", {"PORT": "80"}, "tei", 80),
        ("python /env/bin/lmdeploy serve api_server m", {}, "lmdeploy", 23333),
        ("python -m lmdeploy serve api_server m --server-port 81", {}, "lmdeploy", 81),
    ],
)
def test_servers_and_their_ports(line, environment, backend, port):
    command = recognise(os.getpid(), line.split())
    assert command.backend == backend
    assert binding_of(os.getpid(), command, environment).port == port


@pytest.mark.parametrize(
    "line",
    [
        *("", "python", "python -m", "ollama run m", "ollama runner --port 1", "vllm bench serve"),
        *("llama-server --version", "vim llama-server", "docker run vllm serve", "sh -c vllm"),
        *("python -c vllm serve", "python -m pip install vllm", "python server.py"),
        *("lmdeploy serve proxy", "lmdeploy chat m", "trtllm-serve disaggregated -c a.yaml"),
        "enginewatch run -- llama-server",
    ],
)
def test_other_programs(line):
    assert recognise(os.getpid(), line.split()) is None


@pytest.mark.parametrize(
    ("script", "landmark", "backend"),
    [("server.py", "text_generation.py", "ooba"), ("launch.py", "sd_models.py", "a1111")],
)
def test_a_web_ui_is_known_by_its_folder(tmp_path, monkeypatch, script, landmark, backend):
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules" / landmark).touch()
    assert recognise(os.getpid(), ["python", str(tmp_path / script)]).backend == backend
    monkeypatch.chdir(tmp_path)
    assert recognise(os.getpid(), ["python", script]).backend == backend


@pytest.mark.parametrize(
    ("group", "container", "unit"),
    [
        (f"/docker/{ID}", ID, None),
        (f"/system.slice/docker-{ID}.scope", ID, None),
        (f"/kubepods-burstable-pod1.slice:cri-containerd:{ID}", ID, None),
        (f"/../../kubepods-pod1.slice/cri-containerd-{ID}.scope", ID, None),
        (f"/machine.slice/libpod-conmon-{ID}.scope", None, None),
        ("/system.slice/system-vllm.slice/vllm@chat.service", None, "vllm@chat.service"),
        ("/user.slice/user-1.slice/user@1.service/app.slice/vllm.service", None, None),
        ("/user.slice/user-1.slice/session-3.scope", None, None),
    ],
)
def test_control_groups(group, container, unit):
    assert (container_id(["/", group]), system_unit(["/", group])) == (container, unit)
