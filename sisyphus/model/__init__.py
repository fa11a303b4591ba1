"""What Job, Task, Path and the loader delegate to."""
