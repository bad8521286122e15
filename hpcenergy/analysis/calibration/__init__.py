"""A GPU sensor's response, from a known load."""
