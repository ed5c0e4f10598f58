"""Import an agent from Stable-Baselines3."""
