"""The built-in types of `memory`."""
