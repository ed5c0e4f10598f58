"""Which of a folder's files comes after which, as far as their names tell."""

import re
from pathlib import Path

from twinrl.logs.wording import natural_key

_RANDOM_ID = re.compile(r"(?i)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_TIME_PARTITION = re.compile(
    r"(?i)([^=]*[\W_])?(year|month|week|day|date|hour|minute|time|dt|ds|part|batch|chunk|shard)([\W_][^=]*)?=\d.*"
    r"|[^=]*=\d{4}-\d\d.*"
)


def path_key(path: Path) -> list[object]:
    """A sort key that puts `part-2` before `part-10`, and `part-02` before `part-3`."""
    return [natural_key(re.sub(r"(?<!\d)0+(?=\d)", "", part)) for part in path.parts]


def names_tell_order(earlier: Path, later: Path) -> bool:
    """Return whether two files' paths say which came first. Random ids, and partitions such as `city=Oslo`, do not."""
    first, second = next(pair for pair in zip(earlier.parts, later.parts, strict=False) if pair[0] != pair[1])
    if first != earlier.name and "=" in first:
        return bool(_TIME_PARTITION.fullmatch(first))
    first_id, second_id = _RANDOM_ID.search(first), _RANDOM_ID.search(second)
    if not (first_id and second_id) or first_id[0] == second_id[0]:
        return True
    # Each job numbers its own parts, so only a date or a time before the id orders two jobs.
    starts = first[: first_id.start()], second[: second_id.start()]
    return starts[0] != starts[1] and not first.startswith("part-")
