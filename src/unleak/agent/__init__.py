"""Runs inside the watched program: finds its steps, reads its memory use, and forks snapshots.

This is the only code that can harm a job. It and all that it imports use the standard library alone.
"""
