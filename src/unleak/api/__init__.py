"""The diagnostic functions that a program can call itself. `unleak` exports them."""
