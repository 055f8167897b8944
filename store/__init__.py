"""The log, and the views that are folded from it."""
