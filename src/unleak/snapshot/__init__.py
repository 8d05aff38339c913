"""Runs in a copy of the program: walks the heap, sums it by path, and explains what has grown.

Where there can be no copy, the same code runs in the program, which pauses meanwhile.
"""
