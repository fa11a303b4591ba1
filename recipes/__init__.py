"""Example pipelines. config.py runs the main one, language_model."""
