"""Runs the real managers, workers, engines and store on a simulated system. docs/reliability.md describes it."""
