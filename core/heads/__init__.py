"""The built-in types of `head`."""
