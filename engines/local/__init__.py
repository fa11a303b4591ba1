"""Runs tasks on the manager's machine."""
