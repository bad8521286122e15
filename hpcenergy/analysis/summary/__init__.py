"""From a job's totals to its summary."""
