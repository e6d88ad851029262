"""The report on a period: good requests, availability, the error budget, demand and cost."""
