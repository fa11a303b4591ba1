"""Read-only queries behind the console and the commands."""
