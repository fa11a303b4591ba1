"""The `sis` command."""
