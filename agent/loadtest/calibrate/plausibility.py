"""Results that would schedule a fleet wrongly, although every request succeeded."""

from agent.loadtest.generator.results import BenchRun

_MIN_REPLIES = 0.75
_MAX_REPLIES = 1.5
_MAX_CACHED = 0.5
# Of one request. Each token takes a pass through the model, and no accelerator makes one in 50 µs.
_FASTEST_TOKENS_PER_SECOND = 20_000


def implausible(run: BenchRun) -> str | None:
    ratio = run.output_ratio
    if ratio is not None and ratio < _MIN_REPLIES:
        return (
            f"Replies were cut short, to {ratio:.0%} of the requested tokens. Let the engine "
            "ignore the end-of-sequence token, or lower --output-tokens."
        )
    if ratio is not None and ratio > _MAX_REPLIES:
        return f"The engine reports {ratio:.1f} times the requested tokens, which is implausible."
    if run.time_per_token and run.time_per_token.p50 * _FASTEST_TOKENS_PER_SECOND < 1:
        return (
            f"Single replies came at over {_FASTEST_TOKENS_PER_SECOND:,} tokens/s, faster than "
            "any hardware allows. Check whether a cache or a mock server is answering."
        )
    if run.prompt_tokens and (run.cached_tokens or 0) > _MAX_CACHED * run.prompt_tokens.sum:
        return (
            "Most of each prompt came from a cache, which inflates the rate. Raise --input-tokens."
        )
    return None
