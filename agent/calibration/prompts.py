"""Synthetic prompts."""

import random
import secrets

# Each is one token in common vocabularies, and all have the same length for the others.
_WORDS = (
    "back been book call city come door down each face find fire food form from game good hand "
    "have head help high home idea just keep kind know land last life line long look make many "
    "mind more move name near need next open over part plan play read road room same ship show "
    "side song star take talk team tell time town tree turn walk wall week wind with word work"
)


class Prompts:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._words = _WORDS.split()

    def make(self, words: int) -> str:
        # The nonce comes first and ignores the seed, or a prefix cache would answer the next run.
        nonce = secrets.randbelow(10**8)
        return " ".join((f"{nonce:08}", *self._random.choices(self._words, k=words)))
