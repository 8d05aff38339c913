"""Runs in the supervisor: starts the program, hears its agent and its snapshots, and outlives them."""
