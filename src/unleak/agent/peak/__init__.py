"""The agent of `unleak peak`: it traces a few steps line by line, and then ends the program."""
