"""Labelling a graph with a study's winners."""
