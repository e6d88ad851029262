"""A sample becomes text of the right length, which no cache has seen."""

import random
import secrets

import msgspec

from agent.engines.generation import user_says
from agent.loadtest.workloads.samples import Sample

# Each is one token in common vocabularies, and all have the same length for the others.
_WORDS = (  # noqa: SIM905
    "back been book call city come door down each face find fire food form from game good hand "
    "have head help high home idea just keep kind know land last life line long look make many "
    "mind more move name near need next open over part plan play read road room same ship show "
    "side song star take talk team report time town tree turn walk wall week wind with word work"
).split()
_MAX_TEMPLATE = 40
_WORDS_FOR_A_SLOPE = 8
CHARACTERS_PER_TOKEN = 4


class PromptSizer(msgspec.Struct):
    """Learns from the engine's own token counts how many words give a prompt of a length."""

    # The nonce, a start token and any chat template.
    overhead: float = 5.0
    per_word: float = 1.0
    # The words and tokens of the shortest prompt so far.
    shortest: tuple[int, int] | None = None
    knows_slope: bool = False

    def words_for(self, tokens: float) -> int:
        return max(0, round((tokens - self.overhead) / self.per_word))

    def learn(self, words: int, tokens: int) -> None:
        if tokens < words / 2:
            return  # no count of this prompt: the engine has cut it, or counts something else
        few, their_tokens = self.shortest = min(self.shortest or (words, tokens), (words, tokens))
        if words - few >= _WORDS_FOR_A_SLOPE and not self.knows_slope:
            self.per_word = max(1.0, (tokens - their_tokens) / (words - few))
            self.knows_slope = True
        elif words and not self.knows_slope:
            self.per_word = max(1.0, (tokens - _MAX_TEMPLATE) / words)
        self.overhead = max(0.0, tokens - self.per_word * words)


def synthetic_prompt(words: int, seed: object) -> str:
    """Return a prompt. Its nonce ignores the seed, or a prefix cache would answer the next run."""
    return _after(_nonce(), words, seed)


def _nonce(key: str | None = None) -> str:
    number = secrets.randbelow(10**8) if key is None else random.Random(key).randrange(10**8)
    return f"{number:08}"


def _after(nonce: str, words: int, seed: object) -> str:
    return " ".join((nonce, *random.Random(str(seed)).choices(_WORDS, k=words)))


class Prompts:
    """The prompts of one run. Copies in several processes give the same text for what is shared."""

    def __init__(self, seed: int, sizer: PromptSizer, *, nonces: bool = True) -> None:
        self.sizer = sizer
        self._seed = seed
        self._nonces = nonces
        self._salt = secrets.token_hex(8)
        # Fixed, since a shared block must not change as the sizer learns.
        self._block_per_word = sizer.per_word

    def messages(self, sample: Sample, number: int) -> list[dict[str, str]]:
        if sample.messages is None:
            return [user_says(self._synthetic_prompt(sample, number))]
        first, *rest = _cut(sample.messages, sample.input_tokens)
        if self._nonces:
            nonce = _nonce(None if sample.group is None else self._salt + sample.group)
            first = {**first, "content": f"{nonce} {first['content']}"}
        return [first, *rest]

    def learn(self, sample: Sample, messages: list[dict[str, str]], tokens: int) -> None:
        if sample.messages is None and not sample.blocks and len(messages) == 1:
            self.sizer.learn(messages[0]["content"].count(" "), tokens)

    def _synthetic_prompt(self, sample: Sample, number: int) -> str:
        own_words = self.sizer.words_for(sample.input_tokens or 0)
        seed = (self._seed, number)
        if not sample.blocks:
            return synthetic_prompt(own_words, seed)
        # Unlike the run's own words, a block's are new in each run.
        words = [
            word
            for block, tokens in sample.blocks
            for word in random.Random(f"{self._salt} {block}").choices(
                _WORDS, k=max(1, round(tokens / self._block_per_word))
            )
        ]
        shared = " ".join((_nonce(f"{self._salt} {sample.blocks[0][0]}"), *words[:own_words]))
        return _after(shared, max(0, own_words - len(words)), (self._salt, number))


def _cut(messages: list[dict[str, str]], tokens: int | None) -> list[dict[str, str]]:
    if tokens is None:
        return messages
    kept, room = [], tokens * CHARACTERS_PER_TOKEN
    for message in messages:
        if room > 0:
            kept.append({**message, "content": message["content"][:room]})
        room -= len(message["content"])
    return kept
