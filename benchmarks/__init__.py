"""Benchmarks. Speed is stated as a ratio within one run, since machines differ."""
