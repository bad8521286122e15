"""What may have wasted energy."""
