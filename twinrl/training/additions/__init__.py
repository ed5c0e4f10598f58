"""What a run can add to any algorithm. Each is an `Addition`, which wraps the algorithm from outside."""
