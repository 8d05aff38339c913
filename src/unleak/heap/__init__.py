"""Reads Python's heap as a graph of objects and references. It knows no framework. Start with `walk`."""
