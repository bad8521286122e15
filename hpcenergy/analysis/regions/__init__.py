"""Dividing a curve's energy among regions."""
