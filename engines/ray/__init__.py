"""Runs tasks on a Ray cluster."""
