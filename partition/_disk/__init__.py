"""Stores that outlive their process: entries, and the keys that find them."""
