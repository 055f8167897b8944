"""One server's inputs as a script that can be shrunk, played and written out as a test."""
