"""Runs the real managers, workers, engines and store on a simulated system.

docs/internals/reliability.md describes it.
"""
