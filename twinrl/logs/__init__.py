"""Read logs of decisions, by columns, into arrays."""
