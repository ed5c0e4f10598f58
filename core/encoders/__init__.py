"""The built-in types of `encoder`."""
