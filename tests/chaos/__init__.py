"""`make chaos`: real work under real kills. docs/reliability.md describes it."""
