"""Reading and rewriting the launch lines of srun and mpirun."""
