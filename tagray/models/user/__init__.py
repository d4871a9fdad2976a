"""Methods that users write: `--model FILE.py:Class`."""
