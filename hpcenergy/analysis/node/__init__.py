"""The analysis of one node, and the sum of its results over nodes."""
