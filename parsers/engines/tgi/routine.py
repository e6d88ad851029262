"""The fast path for the JSON record that TGI writes for each success."""

from operator import truediv

from parsers.engines.tgi.batches import FailedBatches
from parsers.engines.tgi.records import all_seconds, decode_success
from parsers.events import Successes
from parsers.formats.blocks import Block

# The durations of one request: in total, in the queue, in inference, and for each token.
_EACH = 4


def skim_successes(block: Block, batches: FailedBatches) -> Successes | None:
    """Moves past the successes that come next, and sums them up."""
    durations = _next_durations(block, batches)
    count = len(durations) // _EACH
    while count:
        try:
            successes = _summed_up(all_seconds(durations[: count * _EACH]))
        except (ValueError, ArithmeticError):
            count //= 2  # one of them is odd, and is left to `feed`
        else:
            block.index += count
            return successes
    return None


def _next_durations(block: Block, batches: FailedBatches) -> list[str]:
    durations: list[str] = []
    lines = block.lines
    has_failed_batch = bool(batches.writers)
    for index in range(block.index, len(lines)):
        line = lines[index]
        if not line.startswith('{"timestamp":') or line.find('"Success"', 0, 120) < 0:
            break
        try:
            # The micro sign makes a line slow to encode as UTF-8, and the unit may be "us" too.
            record = decode_success(line.encode("latin-1", "replace").replace(b"\xb5", b"u"))
        except (ValueError, RecursionError):
            break
        if has_failed_batch and batches.is_ended_by(record.timestamp):
            break
        span = record.span
        durations += (span.total_time, span.queue_time, span.inference_time, span.time_per_token)
    return durations


def _summed_up(seconds: list[float]) -> Successes:
    totals = seconds[0::_EACH]
    per_token = seconds[3::_EACH]
    tokens = sum(map(round, map(truediv, seconds[2::_EACH], per_token)))
    latencies = {"e2e": totals, "queue": seconds[1::_EACH], "time_per_token": per_token}
    return Successes(len(totals), latencies, output_tokens=tokens)
