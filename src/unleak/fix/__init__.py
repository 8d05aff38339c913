"""`unleak fix`: writes the edits that the findings offer, and keeps those that a trial run bears out."""
