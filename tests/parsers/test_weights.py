"""What a start-up log and a model's name show of the weights."""

import pytest

from parsers.common.weights import name_shows_experts, read_weights

WITH_EXPERTS = [
    "Qwen3MoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "Qwen/Qwen3-30B-A3B",
    "/models/mixtral-8x7b.Q4_K_M.gguf",
    "openai/gpt-oss-120b",
    "nvidia/DeepSeek-R1-0528-FP4",
    "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "zai-org/GLM-4.5-Air",
]
DENSE = [
    "LlamaForCausalLM",
    "Qwen/Qwen3-32B",
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B",
    "deepseek-r1:8b",
    "meta-llama/Llama-3.1-405B",
    "THUDM/chatglm-6b",
    "/srv/demoengine/model.gguf",
    None,
]


@pytest.mark.parametrize("name", WITH_EXPERTS + DENSE)
def test_a_name_shows_whether_a_model_has_experts(name):
    assert name_shows_experts(name) == (name in WITH_EXPERTS)


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("Model loading took 7.50 GiB memory and 10.114052 seconds", 7.5 * 2**30),
        ("Loading model weights took 14.0000 GB", 14 * 2**30),
        ("Load weight end. type=Qwen3ForCausalLM, avail mem=17.22 GB, mem usage=1.50 GB.", 3 << 29),
        ("print_info: file size   = 512.00 MiB (4.89 BPW)", 2**29),
    ],
)
def test_the_size_of_the_weights_is_read(line, size):
    (described,) = read_weights(line)
    assert described.weight_bytes == size


@pytest.mark.parametrize(
    ("line", "has_experts"),
    [
        ("Resolved architecture: GptOssForCausalLM", True),
        ("Using default MoE config. Performance might be sub-optimal!", True),
        ("print_info: n_expert         = 128", True),
        ("print_info: n_expert         = 0", False),
        ("Resolved architecture: Qwen3ForCausalLM", False),
    ],
)
def test_experts_are_noticed(line, has_experts):
    assert any(described.has_experts for described in read_weights(line)) == has_experts
