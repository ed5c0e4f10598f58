"""Everything that is written once. Nothing here imports a framework."""
