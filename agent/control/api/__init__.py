"""The routes under /api/v1, and the fleet's metrics."""
