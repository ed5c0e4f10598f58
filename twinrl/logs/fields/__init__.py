"""Turn a log's columns into its features, actions and episodes."""
