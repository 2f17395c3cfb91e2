"""What ranks tell each other: rows, a shared copy, and statistics."""
