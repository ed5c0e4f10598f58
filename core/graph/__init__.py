"""What every part of a model is built from: scopes, calls, primitives, and the base class of each kind."""
