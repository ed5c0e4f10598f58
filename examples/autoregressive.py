"""A distribution over a `Tuple` of `Discrete` actions in which each is chosen knowing those before it.

Its small networks are weights of the model, so they train, convert and save with it. twinrl's own `autoregressive`
does more; this one shows how to write a distribution that has networks.
"""

from gymnasium import spaces

import twinrl


class Autoregressive(twinrl.Distribution):
    class Options(twinrl.Options):
        context: int = 16
        hidden: tuple[int, ...] = (32,)

    @classmethod
    def parameters(cls, space, options):
        if not (isinstance(space, spaces.Tuple) and all(isinstance(part, spaces.Discrete) for part in space)):
            raise twinrl.SpecError(f"chained needs a Tuple of Discrete spaces, got {space}.")
        return {"context": (options.context,)}

    @classmethod
    def noise(cls, space, options):
        return {str(index): ("gumbel", (part.n,)) for index, part in enumerate(space)}

    @classmethod
    def networks(cls, scope, space, options):
        nets, width = {}, options.context
        for index, part in enumerate(space):
            nets[str(index)] = scope.mlp(str(index), width, options.hidden, part.n)
            width += part.n
        return nets

    def unroll(self, choose):
        """The actions that `choose(position, logits)` picks, as indices, and their log-probability."""
        ops, known, actions, log_prob = self.ops, self.params["context"], [], 0.0
        for position, part in enumerate(self.space):
            logits = self.nets[str(position)](known)
            index = choose(position, logits)
            log_prob = log_prob + ops.pick(ops.log_softmax(logits), index)
            known = ops.concat([known, ops.one_hot(index, int(part.n))])
            actions.append(index + int(part.start))
        return tuple(actions), log_prob

    def draw(self, noise):
        return self.unroll(lambda position, logits: self.ops.argmax(logits + noise[str(position)]))[0]

    def mode(self):
        """The likeliest choice at each position in turn."""
        return self.unroll(lambda position, logits: self.ops.argmax(logits))[0]

    def log_prob(self, actions):
        return self.unroll(lambda position, logits: actions[position] - int(self.space[position].start))[1]


twinrl.register_distribution("chained", Autoregressive)

if __name__ == "__main__":
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(4, start=1)])
    model = twinrl.build({"head": {"distribution": "chained"}}, spaces.Box(-1, 1, (5,)), actions)
    report = twinrl.check_parity(model)
    print(report)
    raise SystemExit(not report.ok)
