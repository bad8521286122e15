"""A job's power and calls, in few enough pieces to draw."""
