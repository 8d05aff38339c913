"""Finds, frees and prevents memory leaks in programs that use automatic differentiation."""
