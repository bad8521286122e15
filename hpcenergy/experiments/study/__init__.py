"""A sweep over rank counts and variants."""
