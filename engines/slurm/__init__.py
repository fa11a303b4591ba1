"""The Slurm engine and its parts."""
