"""What the operating system and the interpreter give us: memory, limits, stamps, generators."""
