"""The dialect of each backend. The most general comes last, since detection goes in order."""

from agent.engines import llamacpp, openai, tgi, vllm

DIALECTS = {
    "tgi": tgi.DIALECT,
    "llamacpp": llamacpp.DIALECT,
    "vllm": vllm.DIALECT,
    "openai": openai.DIALECT,
}
