"""Columns as Arrow arrays: what their names mean, what their cells hold, and where each cell stands."""
