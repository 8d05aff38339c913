"""The heap graph: roots, named edges, paths and retained bytes. It knows no framework."""
