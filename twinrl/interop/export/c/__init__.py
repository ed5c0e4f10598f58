"""Export a policy as C source."""
