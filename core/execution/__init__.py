"""What a backend supplies in order to run, compile and train a model."""
