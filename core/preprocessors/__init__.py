"""The built-in `preprocessors`."""
