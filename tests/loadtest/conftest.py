from tests.loadtest.saved import commands

__all__ = ["commands"]
