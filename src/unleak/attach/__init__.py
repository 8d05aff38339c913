"""`unleak attach`: loads the agent into a running job, watches it, and removes the agent again."""
