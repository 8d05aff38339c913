"""Every number that decides a verdict, each with its reason.

Limits that only bound the work or the length of a report stay beside the code that they bound.
"""
