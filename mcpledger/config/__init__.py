"""Reading and writing configuration: where it lives, what an entry means, and which entry wins."""
