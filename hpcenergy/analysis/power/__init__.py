"""From readings to curves of energy, and the choice of the sensors that count."""
