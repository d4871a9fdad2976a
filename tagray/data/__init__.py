"""The text graph, its readers, the benchmarks and the splits."""
