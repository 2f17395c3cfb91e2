"""Readers of text formats, and the detection of how a text file is written."""
