"""Hugging Face Trainer and Lightning in a training job. docs/reference/frameworks.md has the rules."""
