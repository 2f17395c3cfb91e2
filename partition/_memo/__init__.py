"""What a call has read, whether it repeats, and the memory of what readers gave."""
