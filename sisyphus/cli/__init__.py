"""Private. The `sis` command."""
