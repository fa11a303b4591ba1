"""The saved graph, from which commands that only read answer without loading the config."""
