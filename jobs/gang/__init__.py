"""GangJob and its groups of workers."""
