"""Export a policy for serving."""
