"""Frozen language models: pin one, load it, and encode or generate one shard."""
