"""What of a job's arguments makes its id, and which paths lie in them."""
