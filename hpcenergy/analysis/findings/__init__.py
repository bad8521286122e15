"""What wasted energy, what to try, and how much that would save."""
