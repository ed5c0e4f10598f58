"""Losses and optimiser rules: pure functions of tensors."""
