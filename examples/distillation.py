"""Policy distillation (Czarnecki et al., 2019): a new model acts, and learns what a saved one would have done.

twinrl train distill --env CartPole-v1 --set algorithm.teacher=runs/ppo --import examples/distillation.py
"""

import twinrl


class Distillation(twinrl.RolloutAlgorithm):
    head = "policy"

    teacher: str
    """The folder of a saved model, or of a run."""
    epochs: int = 4
    learning_rate: twinrl.Schedule = 3e-3

    def networks(self, model):
        return {"teacher": self.teacher}

    def update(self, learner, batch):
        teacher = learner["teacher"]
        wanted = teacher.distribution(teacher(batch.obs))
        learner.minimize("model", lambda model: wanted.kl(model.distribution(model(batch.obs))))

    def default_distribution(self, is_bounded, is_long):
        # A KL divergence needs two distributions of one type. This is the type that ppo and sac learn.
        return {"type": "squashed_gaussian"} if is_bounded else None


twinrl.register_algorithm("distill", Distillation)
