"""The proof that backends agree."""
