"""What a result was made from, and whether that has changed."""
