"""On the path of another environment's Python, this folder provides Uphill, and nothing that is installed beside it."""
