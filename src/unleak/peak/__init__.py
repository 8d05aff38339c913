"""`unleak peak`: what fills the memory at its highest, and what need not be there."""
