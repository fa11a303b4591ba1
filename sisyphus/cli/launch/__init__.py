"""`sis launch`."""
