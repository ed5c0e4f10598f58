"""Import the policies that RLlib saves, without Ray, and without running any pickle."""
