"""The spool's format and folder, with the standard library only."""
