"""What the commands and a notebook both call: opening, merging and analysing jobs."""
