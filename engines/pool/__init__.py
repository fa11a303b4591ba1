"""Runs a batch engine's short tasks in allocations that they share: its pools and bundles."""
