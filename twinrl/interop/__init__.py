"""Import from other libraries, and export for serving."""
