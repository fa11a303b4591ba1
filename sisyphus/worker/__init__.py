"""One attempt on one node: its claim, its processes and its verdict."""
