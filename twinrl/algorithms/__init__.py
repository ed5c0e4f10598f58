"""The built-in algorithms. Each owns its options, default model, networks and update."""
