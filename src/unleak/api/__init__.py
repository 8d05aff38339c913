"""The functions that a program calls to be diagnosed, which `unleak` exports."""
