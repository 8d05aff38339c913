"""What the agent notes about the program's lines, and a snapshot reads to blame one of them."""
