"""A run's config: reading it, overriding it, its tuned settings, and what a resumed run goes on with."""
