"""The running totals from which the share of good requests and the cost are worked out."""

import msgspec

from agent.schema.histogram import Count


class Usage(msgspec.Struct, gc=False):
    """Clients' requests that have ended since the sidecar's first start. No total ever falls."""

    # Requests that ended in any way. It is `null` if the engine shows no successful requests.
    requests: Count | None = None
    failed: Count = 0  # Those that the engine failed or refused, or that were abandoned.
    # Successful requests that missed a latency limit. It is an estimate if the next two differ.
    late: Count = 0
    late_at_least: Count = 0  # The fewest late requests that the engine's buckets allow.
    late_at_most: Count = 0  # The most late requests that the engine's buckets allow.
    # Successful requests for which the engine did not give a latency that has a limit.
    untimed: Count = 0
    output_tokens: Count | None = None  # The tokens that clients were served.
