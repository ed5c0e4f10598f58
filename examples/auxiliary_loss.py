"""PPO with one more loss: the policy's features also learn to predict the next observation's value.

twinrl train predicting_ppo --env CartPole-v1 --import examples/auxiliary_loss.py --out runs/predicting_ppo
"""

import twinrl
from twinrl.algorithms import Ppo
from twinrl.losses import squared_error


class PredictingPpo(Ppo):
    prediction_weight: twinrl.Schedule = 0.1

    def default_model(self, encoder, action_space):
        return super().default_model(encoder, action_space) | {
            "aux": {"next_value": {"type": "dense", "size": 1}}
        }

    def compute_loss(self, learner, model, batch):
        target = batch.discount * learner["model"](batch.next_obs)["value"]
        error = squared_error(model(batch.obs)["next_value"][..., 0], target)
        learner.log(prediction_loss=error)
        return super().compute_loss(learner, model, batch) + learner.value_of(self.prediction_weight) * error


twinrl.register_algorithm("predicting_ppo", PredictingPpo)
