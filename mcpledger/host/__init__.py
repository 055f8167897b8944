"""The host as embedders meet it. `Core` runs it; each other part adds one area of its API."""
