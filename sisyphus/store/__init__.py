"""The only code that knows the names and formats of files in the work directory."""
