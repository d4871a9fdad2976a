"""Operators that methods share. Each works alone and in a stack of runs."""
