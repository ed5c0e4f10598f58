"""A model as `Policy` and an exported file run it: with no privileged input."""

from twinrl.core.model.plan import Plan
from twinrl.core.model.towers import policy_state


def acting_plan(plan: Plan) -> Plan:
    """Return the plan as acting sees it. It runs on the model's own layers.

    With privileged parts it takes neither those nor the value tower's state, and so gives no `value`. Without
    any, it is `plan` itself.
    """
    policy_view = plan.forward_pass.policy_view
    if policy_view is plan.observations:
        return plan
    acting = object.__new__(Plan)  # `copy.copy` would work the whole plan out anew.
    vars(acting).update(vars(plan))
    acting.observations = policy_view
    acting.state_shapes = policy_state(plan.state_shapes)
    memory = plan.spec.memory
    acting.prev_actions = 0 if memory is None else memory.prev_actions
    acting.prev_rewards = 0 if memory is None else memory.prev_rewards
    return acting
