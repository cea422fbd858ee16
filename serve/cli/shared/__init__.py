"""What the commands share: the terminal, Ray's logs, and a look at a live cluster."""
