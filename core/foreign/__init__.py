"""Networks that twinrl did not build, in a form that names no framework."""
