"""A llama model with random weights. At its default 520 KB a real llama-server loads it in a blink.

It has one token per character and never ends a reply by itself.
"""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

HEADS, CONTEXT = 2, 32768
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_random_model(path: Path, width: int = 64, layers: int = 2) -> None:
    kinds = gguf.TokenType
    vocabulary = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]
    vocabulary += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    first_printable = len(vocabulary)
    vocabulary += [(char, kinds.NORMAL) for char in ["\u2581", *map(chr, range(33, 127))]]

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("tiny-random")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_block_count(layers)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(width // HEADS)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([token for token, _ in vocabulary])
    writer.add_token_types([kind for _, kind in vocabulary])
    writer.add_token_scores([0.0] * len(vocabulary))
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHAT_TEMPLATE)
    for name, tensor in _tensors(len(vocabulary), first_printable, width, layers):
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(
    tokens: int, first_printable: int, width: int, layers: int
) -> Iterator[tuple[str, object]]:
    generator = np.random.default_rng(0)

    def random(*shape: int) -> NDArray[np.float32]:
        return generator.normal(0, 0.02, shape).astype(np.float32)

    ones = np.ones(width, np.float32)
    embedding, output = random(tokens, width), random(tokens, width)
    # Channel 0 is a bias against byte and control tokens, the end of sequence among them.
    # A wide model's layers add more noise to it.
    embedding[:, 0], output[:, 0] = max(1.0, width / 256), 0.0
    output[:first_printable, 0] = -10.0
    yield from (("token_embd", embedding), ("output_norm", ones), ("output", output))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            yield f"blk.{layer}.{name}", ones
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            yield f"blk.{layer}.{name}", random(width, width)
        for name in ("ffn_gate", "ffn_up"):
            yield f"blk.{layer}.{name}", random(2 * width, width)
        yield f"blk.{layer}.ffn_down", random(width, 2 * width)
