"""The HDF5 job file."""
