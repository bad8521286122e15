"""Fitting the power of regions and kernels that are shorter than the sensor can see."""
