"""What transports leave behind."""
