"""One client's conversation."""

import math
from typing import NamedTuple

from agent.loadtest.workloads.prompts import CHARACTERS_PER_TOKEN

Messages = list[dict[str, str]]


class _Turn(NamedTuple):
    messages: Messages
    tokens: int


class Chat:
    def __init__(self, turns: int, context_tokens: int | None) -> None:
        self._turns = turns
        self._context_tokens = context_tokens or math.inf
        self._history: list[_Turn] = []
        self._answered = 0

    def with_history(self, question: Messages, needs_tokens: int) -> Messages:
        """Return the question after as many of the latest turns as fit the context."""
        if self._answered >= self._turns:
            self._history = []
            self._answered = 0
        while self._history and self._held + needs_tokens > self._context_tokens:
            del self._history[0]
        return [*(message for turn in self._history for message in turn.messages), *question]

    def add(self, question: Messages, answer: str, total_tokens: int | None) -> None:
        """Record a successful turn. `total_tokens` is the engine's count, history included."""
        messages = [*question, {"role": "assistant", "content": answer}]
        tokens = total_tokens - self._held if total_tokens else estimate_tokens(messages)
        self._history.append(_Turn(messages, tokens))
        self._answered += 1

    @property
    def _held(self) -> int:
        return sum(turn.tokens for turn in self._history)


def estimate_tokens(messages: Messages) -> int:
    return sum(len(message["content"]) for message in messages) // CHARACTERS_PER_TOKEN + 1
