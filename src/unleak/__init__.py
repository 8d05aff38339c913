"""Finds, frees and prevents memory leaks in programs that use automatic differentiation."""

from unleak.bridge import wrap
from unleak.collector import collect

__all__ = ["collect", "wrap"]
