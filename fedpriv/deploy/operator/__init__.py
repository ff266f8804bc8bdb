"""What the operator of a study does on the server's host."""
