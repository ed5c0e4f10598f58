"""Gymnasium spaces as flat, named arrays."""
