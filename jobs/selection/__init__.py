"""Evaluating checkpoints while they appear, and picking the best."""
