"""Traces that other tools wrote, read into the arrays of ``model/recording.py``."""
