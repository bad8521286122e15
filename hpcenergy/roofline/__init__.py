"""Rooflines in time and in energy: measuring them, fitting them, and showing them."""
