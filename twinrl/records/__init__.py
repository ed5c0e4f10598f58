"""Raw rows of a log to a model's features, and its actions back to labels."""
