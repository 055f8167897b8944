"""Servers that are played, from a recording or a model, and the ways to put a client in front of one."""
