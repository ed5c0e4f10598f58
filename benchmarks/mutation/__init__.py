"""The parts of `benchmarks/parity_mutation.py`."""
