"""The pure machine, the Trio actors that drive it, and the transports that they use."""
