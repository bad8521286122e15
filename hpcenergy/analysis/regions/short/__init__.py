"""Regions that are shorter than the sensor can see."""
