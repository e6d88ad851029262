"""Reads the flags that change an engine's speed from its command line, by an allow-list."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from parsers.events import Setting

# No such value can hold a key, a path or a prompt template.
_VALUE = re.compile(r"-?[\w.,:+]{1,24}")
# Each row is a flag's name, its other spellings, and its variable. A "!" marks a switch.
_FLAGS = {
    "llamacpp": """
        --threads -t LLAMA_ARG_THREADS; --threads-batch -tb; --ctx-size -c LLAMA_ARG_CTX_SIZE;
        --batch-size -b LLAMA_ARG_BATCH; --ubatch-size -ub LLAMA_ARG_UBATCH;
        --parallel -np LLAMA_ARG_N_PARALLEL; --flash-attn -fa LLAMA_ARG_FLASH_ATTN;
        --cache-type-k -ctk LLAMA_ARG_CACHE_TYPE_K; --cache-type-v -ctv LLAMA_ARG_CACHE_TYPE_V;
        --n-gpu-layers -ngl --gpu-layers LLAMA_ARG_N_GPU_LAYERS;
        --split-mode -sm LLAMA_ARG_SPLIT_MODE;
        --tensor-split -ts LLAMA_ARG_TENSOR_SPLIT; --n-cpu-moe -ncmoe LLAMA_ARG_N_CPU_MOE;
        --cache-reuse LLAMA_ARG_CACHE_REUSE; --cache-ram -cram LLAMA_ARG_CACHE_RAM; --numa;
        --load-mode -lm LLAMA_ARG_LOAD_MODE; --spec-draft-n-max LLAMA_ARG_SPEC_DRAFT_N_MAX;
        --draft-max --draft; --spec-type; --poll; !--cpu-moe -cmoe; !--no-kv-offload -nkvo;
        !--no-mmap; !--mlock; !--no-cont-batching -nocb; !--kv-unified -kvu; !--no-cache-prompt;
        !--swa-full; !--no-repack -nr; !--no-op-offload""",
    "vllm": """
        --max-num-seqs; --max-num-batched-tokens; --max-model-len; --block-size; --dtype;
        --tensor-parallel-size -tp; --pipeline-parallel-size -pp; --data-parallel-size -dp;
        --gpu-memory-utilization; --kv-cache-dtype; --kv-cache-memory-bytes; --quantization -q;
        --cpu-offload-gb; --num-gpu-blocks-override; --attention-backend VLLM_ATTENTION_BACKEND;
        --scheduling-policy; --api-server-count; VLLM_CPU_KVCACHE_SPACE; !--enforce-eager;
        !--no-enable-prefix-caching; !--no-enable-chunked-prefill; !--disable-custom-all-reduce;
        !--enable-expert-parallel; !--async-scheduling; !--no-async-scheduling; !--enable-lora""",
    "sglang": """
        --max-running-requests; --max-total-tokens; --chunked-prefill-size; --max-prefill-tokens;
        --context-length; --mem-fraction-static; --tp-size --tp --tensor-parallel-size;
        --dp-size --dp --data-parallel-size; --ep-size --ep; --dtype; --kv-cache-dtype;
        --quantization; --attention-backend; --sampling-backend; --schedule-policy; --page-size;
        --schedule-conservativeness; --cuda-graph-max-bs; --speculative-algorithm;
        --speculative-num-steps; !--disable-cuda-graph; !--disable-radix-cache;
        !--disable-overlap-schedule; !--enable-torch-compile; !--enable-dp-attention;
        --attn-dp-size; --cuda-graph-max-bs-decode; --cuda-graph-backend-decode;
        !--disable-decode-cuda-graph; !--disable-prefill-cuda-graph;
        !--enable-mixed-chunk; !--disable-custom-all-reduce""",
    "ollama": """
        OLLAMA_NUM_PARALLEL; OLLAMA_CONTEXT_LENGTH; OLLAMA_FLASH_ATTENTION; OLLAMA_KV_CACHE_TYPE;
        OLLAMA_MAX_LOADED_MODELS; OLLAMA_MAX_QUEUE; OLLAMA_GPU_OVERHEAD; OLLAMA_SCHED_SPREAD""",
    "rtp-llm": """
        --concurrency-limit CONCURRENCY_LIMIT; --max-seq-len MAX_SEQ_LEN; --tp-size TP_SIZE;
        --reuse-cache REUSE_CACHE; --max-context-batch-size MAX_CONTEXT_BATCH_SIZE""",
    "mlc-llm": "--mode; --speculative-mode; --prefix-cache-mode; --prefill-mode",
}


def performance_flags(
    backend: str, command: Sequence[str], environment: Mapping[str, str]
) -> dict[str, Setting]:
    """By each flag's long name. As in the engines, a flag wins over a variable, and a later one."""
    rows = [row.split() for row in _FLAGS.get(backend, "").split(";") if row.strip()]
    names = {spelling.lstrip("!"): row[0] for row in rows for spelling in row}
    found: dict[str, Setting] = {}
    for variable, name in names.items():
        if variable[0] != "-" and _VALUE.fullmatch(value := environment.get(variable, "")):
            found[name] = value
    for word, following in pairwise([*command, ""]):
        flag, has_value, value = word.partition("=")
        if word[:1] == "-" and (name := names.get(flag.replace("_", "-"), "")):
            value = value if has_value else following
            # Some flags took no value in earlier versions, and the next flag follows at once.
            is_bare = name[0] == "!" or not value or re.match(r"-\D", value)
            found[name.lstrip("!")] = (
                True if is_bare else value if _VALUE.fullmatch(value) else "set"
            )
    return found
