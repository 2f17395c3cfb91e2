"""Guesses about text: its encoding, its dialect, where its rows lie, and their types."""
