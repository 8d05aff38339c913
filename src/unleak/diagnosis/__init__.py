"""Snapshots in, findings out: growth, cause, blame and fix."""
