"""The list of checks."""

from agent.analysis.checks import causes

FINDING_IDS = ("gpu_fault", "host_gpu_fault", *causes.FINDING_IDS)
