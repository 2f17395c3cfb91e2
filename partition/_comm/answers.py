"""Moved."""

from partition._serve.answers import describe, gather, value_counts  # noqa: F401
