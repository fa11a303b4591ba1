"""`make chaos`: real work under real kills. docs/internals/reliability.md describes it."""
