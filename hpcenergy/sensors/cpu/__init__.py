"""CPU packages and RAM: their counters, and the estimate."""
