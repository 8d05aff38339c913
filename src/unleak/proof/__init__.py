"""Runs in a throw-away copy of the program: cuts references, and measures what that frees."""
