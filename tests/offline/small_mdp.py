"""A three-state MDP with uneven time gaps, solved exactly, and logs of it."""

import numpy as np

GAMMA = 0.9
REWARD = np.array([[0.0, 1.0], [0.5, -0.5], [2.0, 0.0]])
# MOVES[state, action] is the chance of each next state; what is left over ends the episode.
MOVES = np.array(
    [
        [[0.0, 0.75, 0.25], [0.25, 0.0, 0.0]],
        [[0.25, 0.0, 0.5], [0.0, 0.25, 0.75]],
        [[0.25, 0.0, 0.0], [0.0, 0.5, 0.25]],
    ]
)
GAPS = np.array([[1.0, 3.0], [4.0, 1.0], [2.0, 1.0]])
LOGGING = np.array([[0.5, 0.5], [0.75, 0.25], [0.5, 0.5]])
TARGET = np.array([[0.7, 0.3], [0.6, 0.4], [0.75, 0.25]])


def q_values(policy=None, gaps=1.0):
    """Of `policy`, or of the best one."""
    q = np.zeros((3, 2))
    for _ in range(500):
        v = q.max(axis=1) if policy is None else (policy * q).sum(axis=1)
        q = REWARD + GAMMA**gaps * (MOVES @ v)
    return q


def value(policy, gaps=1.0):
    return float(policy[0] @ q_values(policy, gaps)[0])


def sampled_log(episodes, rng, gaps=None):
    """Columns of single decisions under `LOGGING`. Every episode starts in state 0."""
    alive, state, parts = np.arange(episodes), np.zeros(episodes, int), []
    while len(alive):
        action = (rng.random(len(alive)) < LOGGING[state, 1]).astype(int)
        after = (rng.random(len(alive))[:, None] >= MOVES[state, action].cumsum(axis=1)).sum(axis=1)
        parts.append((alive, np.full(len(alive), len(parts)), state, action, after == 3))
        alive, state = alive[after < 3], after[after < 3]
    episode, step, state, action, terminal = map(np.concatenate, zip(*parts, strict=True))
    columns = {"mdp_id": episode, "sequence_number": step, "state": state, "action": action}
    columns |= {"reward": REWARD[state, action], "propensity": LOGGING[state, action], "terminal": terminal}
    return columns if gaps is None else columns | {"time_diff": gaps[state, action]}


def exact_log(gaps):
    """Ready transitions whose frequencies are exactly the MDP's and the logging policy's."""
    rows = []
    for state, action in np.ndindex(3, 2):
        chances = [*MOVES[state, action], 1 - MOVES[state, action].sum()]
        for after, next_action in np.ndindex(4, 2):
            row = {"state": f"s{state}", "action": action, "reward": REWARD[state, action]}
            row |= {"next_state": f"s{after % 3}", "next_action": next_action, "terminal": after == 3}
            copies = round(16 * chances[after] * LOGGING[after % 3, next_action])
            rows += [row | {"time_diff": np.broadcast_to(gaps, (3, 2))[state, action]}] * copies
    return [row | {"mdp_id": index} for index, row in enumerate(rows)]
