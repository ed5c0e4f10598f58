"""From what a user wrote to a complete config and a first model, before anything is trained."""
