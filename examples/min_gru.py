"""minGRU (Feng et al., 2024) as a memory of one's own, written once and run on every backend.

twinrl train examples/training/ppo-min-gru.yaml --out runs/min-gru
"""

from gymnasium import spaces

import twinrl


class MinGru(twinrl.Memory):
    """A GRU whose gate and candidate read the input alone, and not the state. `size` is inherited."""

    layers: int = 1

    def build(self, scope, inputs):
        cells = {}
        for index in range(self.layers):
            width = inputs if index == 0 else self.size
            gate = scope.dense(f"gate_{index}", width, self.size)
            candidate = scope.dense(f"candidate_{index}", width, self.size)
            cells[f"h_{index}"] = gate, candidate

        def step(call, x, state):
            """Take one step: `x` is `[B, inputs]`, and each entry of `state` is `[B, size]`."""
            next_state = {}
            for name, (gate, candidate) in cells.items():
                z = call.ops.sigmoid(gate(call, x))
                x = (1 - z) * state[name] + z * candidate(call, x)
                next_state[name] = x
            return x, next_state

        return step, dict.fromkeys(cells, (self.size,))


twinrl.register_memory("min_gru", MinGru)

if __name__ == "__main__":
    spec = {"memory": {"type": "min_gru", "size": 8, "layers": 2, "prev_actions": 1}}
    model = twinrl.build(spec, spaces.Box(-1, 1, (5,)), spaces.Discrete(3))
    report = twinrl.check_parity(model)
    print(report)
    raise SystemExit(not report.ok)
