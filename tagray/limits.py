"""The largest inputs that tagray takes. docs/own-data.md states them."""

MAX_RUNS = 100_000
