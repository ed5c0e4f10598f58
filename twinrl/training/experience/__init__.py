"""Acting in environments, exploring, and keeping what followed until a run learns from it."""
