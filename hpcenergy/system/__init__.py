"""Files and settings on the user's machine."""
