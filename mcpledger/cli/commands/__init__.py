"""One module for each group of commands. Each has `register(app)`, and is found by its place here."""
