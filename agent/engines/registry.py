"""Another name for the catalog's list."""

from agent.engines.catalog import ENGINES

DIALECTS = ENGINES
