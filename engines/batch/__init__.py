"""What the engines for batch schedulers share."""
