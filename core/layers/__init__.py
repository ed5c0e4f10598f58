"""The built-in layers of a `stack`."""
