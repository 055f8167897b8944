"""Deciding a recorded run again, with no server."""
