"""Figures, charts and pages as people read them."""
