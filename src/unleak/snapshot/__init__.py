"""Runs in a forked copy of the program: walks the heap, sums it by path, and explains what has grown.

Where the process cannot be forked, the same code runs in the program, which pauses meanwhile.
"""
