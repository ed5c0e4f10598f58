"""What the user writes: frozen, validated, YAML or JSON."""
