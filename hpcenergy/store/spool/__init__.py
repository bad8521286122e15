"""The spool: its format, its folder, and writing and reading it."""
