"""First on a script's PYTHONPATH, so it holds nothing but the hook."""
