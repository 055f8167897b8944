"""Between the bytes of a message and what the machine and the log take from it. Nothing here does I/O."""
