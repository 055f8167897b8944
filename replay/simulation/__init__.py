"""Drives the real machine against model servers under seeded faults, and checks every step."""
