"""Turns the events of a run into findings and a verdict. It reads no clock, file or process, so it can be replayed.

Start at `process.py`.
"""
