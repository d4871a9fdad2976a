"""The graph loop and its two executors."""
