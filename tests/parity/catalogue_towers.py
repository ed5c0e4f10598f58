"""The catalogue's entries for custom memory, value towers and further outputs: a spec, an observation space and an action space each."""

ENTRIES = {}
