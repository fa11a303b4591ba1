"""The functions of `tk` that are loaded on first use."""
