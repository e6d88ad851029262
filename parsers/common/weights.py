"""What an engine's start shows of its model's weights: their size, and whether it has experts."""

from collections.abc import Iterator

from parsers.events import Described
from parsers.patterns import regex

# Qwen3MoeForCausalLM   or   Qwen/Qwen3-30B-A3B   or   mixtral-8x7b.Q4_K_M.gguf
_NAME_WITH_EXPERTS = regex(
    r"(?i)(?-i:Mo[eE])|moe(?![a-z])|mixtral|gpt-?oss|llama-?4(?![\d.]|b)|dbrx|jamba|qwen3-?next"
    r"|minimax|kimi-?(?:k\d|linear|vl)|glm-?(?:4\.[5-9]|[5-9])(?![\d.]*b)"
    r"|deepseek-?(?:coder-)?(?:v[2-9]|r1)(?!.*(?:distill|qwen|llama|:\d\d?(?:\.\d)?b))"
    r"|\dx\d+(?:\.\d+)?b|[-_]a\d+(?:\.\d+)?b"
)
_SIZE = regex(
    # Model loading took 7.51 GiB memory and 10.114052 seconds
    # Loading model weights took 14.9888 GB
    r"(?:(?:Model loading|Loading model weights) took "
    # Load weight end. type=Qwen3ForCausalLM, dtype=torch.float16, avail mem=17.22 GB, mem usage=1.50 GB.
    r"|Load weight end\..{0,300} mem usage="
    # print_info: file size   = 4.58 GiB (4.89 BPW)
    r"|(?:print_info: file|llm_load_print_meta: model) size += )"
    r"(?P<size>\d{1,6}\.\d{1,9}) ?(?P<unit>[GM])i?B"
)
# Resolved architecture: Qwen3MoeForCausalLM
_ARCHITECTURE = regex(r"(?:Resolved architecture: |Load weight end\..{0,40} type=)(\w{1,100})")
_EXPERTS = regex(
    # Using default MoE config. Performance might be sub-optimal!
    r"Using .{0,300}\bMoE\b"
    # print_info: n_expert         = 128
    r"|(?:print_info|llm_load_print_meta): n_expert += [1-9]"
)
# The engines count in powers of two, also where they write GB.
_UNITS = {"M": 2**20, "G": 2**30}


def name_shows_experts(name: str | None) -> bool:
    """Whether the name of a model or an architecture is that of a mixture of experts."""
    last_parts = "/".join((name or "").split("/")[-3:])
    return _NAME_WITH_EXPERTS.search(last_parts) is not None


def read_weights(message: str) -> Iterator[Described]:
    architecture = _ARCHITECTURE.match(message)
    if _EXPERTS.match(message) or (architecture and name_shows_experts(architecture[1])):
        yield Described(has_experts=True)
    if size := _SIZE.match(message):
        yield Described(weight_bytes=round(float(size["size"]) * _UNITS[size["unit"]]))
