"""Counts tokens for an engine that does not."""

import functools
from collections.abc import Callable
from pathlib import Path

from agent.errors import UsageError, missing_extra


@functools.cache
def token_counter(name: str) -> Callable[[str], int]:
    """`name` is a tokenizer.json, a folder with one, or a model on Hugging Face."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise missing_extra("--tokenizer", "tokenizer") from error
    path = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
    is_local = path.exists() or path.suffix == ".json"
    try:
        loaded = Tokenizer.from_file(str(path)) if is_local else Tokenizer.from_pretrained(name)
        loaded.padding = loaded.truncation = None
        tokenizer = loaded.compile()
    except Exception as error:  # the hub client has errors of its own
        cause = str(error).splitlines()[0]
        raise UsageError(f"Cannot load --tokenizer {name}: {cause.rstrip('.')}.") from error
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
