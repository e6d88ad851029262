"""Prompts from a file: conversations, prompts, documents with questions, agent steps or text."""

import ast
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from agent.engines.generation import user_says
from agent.errors import UsageError
from agent.loadtest.workloads import cells
from agent.loadtest.workloads.chat import Messages, estimate_tokens
from agent.loadtest.workloads.prompts import CHARACTERS_PER_TOKEN
from agent.loadtest.workloads.samples import Sample
from agent.loadtest.workloads.table import Row, json_rows, opened

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant"}
_OUTPUT_KEYS = ("outputtokens", "maxtokens", "outputlength", "outputlen")
# Shorter turns of a logged conversation are greetings.
_MIN_TURN = 4
_PASSAGES = 256


def read_dataset(path: Path, passage_tokens: int, rng: random.Random) -> list[Sample]:
    """Return a file's prompts. One from plain text has at least `passage_tokens` tokens."""
    with opened(path) as (file, is_json):
        if is_json or path.suffix.lower() in (".json", ".jsonl"):
            samples = [sample for row in json_rows(path, file) for sample in _checked(row)]
        else:
            samples = _passages([line for line in file if line.strip()], passage_tokens, rng)
    if not samples:
        raise UsageError(f"{path} has no usable prompts.")
    return samples


def _checked(row: Row) -> list[Sample]:
    try:
        return list(_samples(row))
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        # The error's own text may quote a prompt.
        raise UsageError(
            f"{row.where}: This is not a prompt. A record needs 'prompt', 'messages' or "
            "'conversations'. See docs/reference/workloads.md."
        ) from error


def _samples(row: Row) -> Iterator[Sample]:
    record = row.cells
    if "conversations" in record or "conversation" in record:  # ShareGPT, WildChat
        turns = _messages(record.get("conversations") or record.get("conversation") or [])
        pairs = (pair for pair in itertools.pairwise(turns) if pair[0]["role"] == "user")
        for question, answer in itertools.islice(pairs, 1):
            if min(estimate_tokens([question]), estimate_tokens([answer])) >= _MIN_TURN:
                yield Sample(messages=[question], output_tokens=estimate_tokens([answer]))
    elif "qapairs" in record:  # LooGLE, whose list is saved as Python text
        listed = record["qapairs"]
        for pair in ast.literal_eval(listed) if isinstance(listed, str) else listed:
            yield _grouped(row, f"{record['input']}\n{pair['Q']}", str(pair["A"]))
    elif "prompt" in record or "messages" in record:
        yield _prompt(row)
    else:  # ReAct: each step's prompt extends the one before
        ((transcript, steps),) = row.as_written.items()
        for step in steps:
            said = f"\nThought: {step['thought']}\nAction: {step['action']}"
            yield _grouped(row, transcript, said)
            transcript += f"{said}\nObservation: {step['observation']}"


def _prompt(row: Row) -> Sample:
    record = row.cells
    given = record.get("messages") or record["prompt"]
    schema, group = record.get("schema"), record.get("group")
    sample = Sample(
        messages=[user_says(given)] if isinstance(given, str) else _messages(given),
        schema=dict(orjson.loads(schema) if isinstance(schema, str) else schema)
        if schema
        else None,
        group=None if group is None else str(group),
    )
    if not sample.messages:
        raise ValueError("no message")
    if key := next((key for key in _OUTPUT_KEYS if record.get(key) is not None), None):
        (sample.output_tokens,) = cells.counts([row.cell(key, "The output length")])
    elif isinstance(completion := record.get("completion"), str):
        sample.output_tokens = estimate_tokens([user_says(completion)])
    return sample


def _messages(turns: list[Any]) -> Messages:
    messages: Messages = []
    for turn in turns:
        role = turn.get("role") or turn.get("from") or ("user", "assistant")[len(messages) % 2]
        content = turn["content"] if "content" in turn else turn["value"]
        if not isinstance(content, str):
            raise TypeError("only text is sent")
        messages.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
    return messages


def _grouped(row: Row, prompt: str, answer: str) -> Sample:
    tokens = estimate_tokens([user_says(answer)])
    return Sample(messages=[user_says(prompt)], output_tokens=tokens, group=row.where)


def _passages(lines: list[str], tokens: int, rng: random.Random) -> list[Sample]:
    if not lines:
        return []
    passages = []
    for _ in range(_PASSAGES):
        chosen, length = [], 0
        while length < tokens * CHARACTERS_PER_TOKEN:
            chosen.append(rng.choice(lines))
            length += len(chosen[-1])
        passages.append(Sample(messages=[user_says("".join(chosen))], input_tokens=tokens))
    return passages
