"""The command line. The only place where errors become text."""
