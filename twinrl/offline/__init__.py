"""Learning from logged decisions."""
