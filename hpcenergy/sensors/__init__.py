"""Sources of readings, each behind the interface in base.py."""
