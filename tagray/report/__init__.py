"""Selection and tables, from the run store alone. Nothing here imports torch."""
