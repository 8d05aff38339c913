"""`unleak attach`: brings the agent into a job that is running, and takes it out again."""
