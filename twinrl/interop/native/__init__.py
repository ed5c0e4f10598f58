"""Import a user's own torch module or Keras model."""
