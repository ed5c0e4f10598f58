"""JAX trains in one process. Several would each learn alone, and write over each other's files."""

import json
import os

import jax

from twinrl.core.errors import RunError, UnsupportedError
from twinrl.core.execution.workers import Workers


def join() -> Workers:
    """Return the group that holds this process alone. Refuse a process that was started as one of several."""
    counts = {
        "WORLD_SIZE": os.environ.get("WORLD_SIZE", "1"),
        "TF_CONFIG": str(_tasks_in_tf_config()),
        "jax.process_count()": str(jax.process_count()),
    }
    for setting, count in counts.items():
        if count != "1":
            raise UnsupportedError(
                f"{setting} says that there are {count} workers, and the jax backend trains in one process. "
                "Start only one, or use the backend torch or tf."
            )
    return Workers()


def _tasks_in_tf_config() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}").get("cluster", {})
        return max(1, sum(len(cluster.get(job, ())) for job in ("chief", "worker")))
    except (ValueError, TypeError, AttributeError) as error:
        raise RunError(f"TF_CONFIG does not describe a cluster of workers: {error}") from None
