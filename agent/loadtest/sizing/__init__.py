"""Works out how many workers a workload needs, and what they cost."""
