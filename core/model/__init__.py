"""A whole model: its spec, its plan, its forward pass and its serving function."""
