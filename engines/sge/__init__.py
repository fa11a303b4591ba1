"""The Grid Engine engine."""
