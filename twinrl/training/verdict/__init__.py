"""How a finished run in environments has done, and if it has not learned, why."""
