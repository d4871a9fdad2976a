"""The stage cache and the run store."""
