"""The live page of `sis web` and `sis manager --http`."""
