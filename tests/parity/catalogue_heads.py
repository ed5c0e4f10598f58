"""The catalogue's entries for critics, quantiles, pointers and custom heads: a spec, an observation space and an action space each."""

ENTRIES = {}
