"""What the loop drives: a trainer feeds an algorithm from rollouts or from a replay."""
