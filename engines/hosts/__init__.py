"""Runs tasks on machines that have no scheduler."""
