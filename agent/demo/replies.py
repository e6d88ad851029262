"""The simulated engines' side of TGI's and OpenAI's routes. A word is a token."""

from typing import NamedTuple

import orjson

from agent.engines.fields import Json

_TOKEN = " word"


class Ask(NamedTuple):
    api: str
    prompt_tokens: int
    output_tokens: int
    streams: bool


def read_ask(path: str, body: Json) -> Ask:
    if "inputs" in body:
        tokens = body["parameters"]["max_new_tokens"]
        return Ask("tgi", len(body["inputs"].split()), tokens, path.endswith("_stream"))
    texts = [message["content"] for message in body.get("messages", ())] or [body["prompt"]]
    return Ask(
        "chat" if "messages" in body else "completions",
        len(str(texts).split()),
        body.get("max_tokens") or body["max_completion_tokens"],
        bool(body.get("stream")),
    )


def bytes_for_token(ask: Ask, index: int) -> bytes:
    is_last = index == ask.output_tokens - 1
    if not ask.streams:
        return orjson.dumps(_event(ask, _TOKEN * ask.output_tokens, is_last)) if is_last else b""
    done = b"data: [DONE]\n\n" if is_last and ask.api != "tgi" else b""
    return b"data: %s\n\n%s" % (orjson.dumps(_event(ask, _TOKEN, is_last)), done)


def _event(ask: Ask, text: str, is_last: bool) -> Json:
    if ask.api == "tgi":
        details = {"generated_tokens": ask.output_tokens, "input_length": ask.prompt_tokens}
        end = {"generated_text": _TOKEN * ask.output_tokens, "details": details}
        return ({"token": {"text": text}} if ask.streams else {}) | (end if is_last else {})
    choice: Json = {"index": 0, "finish_reason": "length" if is_last else None}
    if ask.api == "chat":
        choice["delta" if ask.streams else "message"] = {"content": text}
        kind = "chat.completion.chunk" if ask.streams else "chat.completion"
    else:
        choice["text"], kind = text, "text_completion"
    usage = {"prompt_tokens": ask.prompt_tokens, "completion_tokens": ask.output_tokens}
    return {"object": kind, "choices": [choice], "usage": usage if is_last else None}
