"""A machine's rooflines, from a recorded sweep."""
