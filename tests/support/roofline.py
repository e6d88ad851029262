"""A simulated engine whose steps cost what a GPU's do, which is not the capacity model's sum.

A step takes as long as the slower of two things: reading the weights and the KV cache, and the
arithmetic. So extra sequences are nearly free until the arithmetic takes over. A step that only
decodes is padded to the size of a captured CUDA graph, so its cost rises in stairs.
"""

import math
import random

from agent.demo.scheduling import BatchScheduler

# Seconds, like those of a 7B model on one GPU.
LAUNCH = 0.001
READ_WEIGHTS = 0.011
READ_CACHED_TOKEN = 6e-8
COMPUTE_TOKEN = 7e-5
COMPUTE_ATTENTION_PAIR = 3e-9

GRAPH_SIZE_STEP = 8
JITTER = 0.05


class RooflineScheduler(BatchScheduler):
    def __init__(self, profile):
        super().__init__(profile, lambda _: None)
        self._noise = random.Random(0)

    def _duration(self, batch):
        tokens = sum(count for _, count in batch)
        if tokens == len(batch):
            tokens = GRAPH_SIZE_STEP * math.ceil(tokens / GRAPH_SIZE_STEP)
        cached = sum(request.cached for request, _ in batch)
        pairs = sum(count * (request.cached + count / 2) for request, count in batch)
        reading = READ_WEIGHTS + READ_CACHED_TOKEN * cached
        computing = COMPUTE_TOKEN * tokens + COMPUTE_ATTENTION_PAIR * pairs
        return (LAUNCH + max(reading, computing)) * self._noise.lognormvariate(0, JITTER)


class ExpertsScheduler(BatchScheduler):
    """A mixture of experts: a step reads each expert that any of its tokens is routed to."""

    EXPERTS = 128
    ROUTES = 8
    READ_EXPERT = 2.5e-4

    def __init__(self, profile):
        super().__init__(profile, lambda _: None)

    def _duration(self, batch):
        tokens = sum(count for _, count in batch)
        read = self.EXPERTS * (1 - (1 - self.ROUTES / self.EXPERTS) ** tokens)
        return super()._duration(batch) + self.READ_EXPERT * read
