"""Answers from a log, without its servers: what was allowed, what was called, and what broke."""
