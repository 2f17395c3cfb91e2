"""Readers of formats that carry their own types."""
