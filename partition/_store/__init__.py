"""Samples as columns (Block), and in mapped memory (Store). Only this package knows the layout."""
