"""Encoders, memory and heads: the wiring between a backend's leaf layers."""
