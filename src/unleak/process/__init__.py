"""For any of unleak's processes: the meters, the sockets, and making and waiting for copies."""
