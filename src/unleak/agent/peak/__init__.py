"""The agent of `unleak peak`: it records a few steps line by line, and then ends the program."""
