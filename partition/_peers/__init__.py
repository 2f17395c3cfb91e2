"""What ranks learn of each other without waiting."""
