"""Running the known load that calibrates a GPU's sensor."""
