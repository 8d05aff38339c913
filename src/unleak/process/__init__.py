"""Tools for all of unleak's processes: measuring memory, sockets, and forking and waiting for snapshots."""
