"""Runs in the supervisor: summaries of snapshots in, findings out. It reads no clock, file or process."""
