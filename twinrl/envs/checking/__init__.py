"""Check an environment for the faults that keep an agent from learning."""
