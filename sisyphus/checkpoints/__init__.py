"""A training's checkpoints as files. Nothing here imports torch."""
