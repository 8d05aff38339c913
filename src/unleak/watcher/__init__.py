"""What runs inside the watched process: steps, meters, and when to take a snapshot."""
