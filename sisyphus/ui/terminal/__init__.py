"""What a manager writes to the terminal, and asks there."""
