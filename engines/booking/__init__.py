"""What the engines share that have no queue to ask, and so book their submissions in the work directory."""
