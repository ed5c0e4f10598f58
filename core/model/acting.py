"""A model as `Policy` and an exported file run it: with no privileged input."""

from twinrl.core.model.plan import Plan
from twinrl.core.model.towers import policy_state


def acting_plan(plan: Plan) -> Plan:
    """Return the plan as acting sees it. It runs on the model's own layers.

    With privileged parts it takes neither those nor the value tower's state, and so gives no `value`. Without
    any, it is `plan` itself.
    """
    reads_everything = plan.forward_pass.parts.policy_view is plan.observations
    return plan if reads_everything else _with_the_policys_inputs(plan)


def action_only_plan(plan: Plan) -> Plan:
    """Return the least of the plan that decides the action. Run it with `with_value=False`."""
    value_feeds_the_scores = plan.acting_head().are_q_values
    trimmed = _copy(acting_plan(plan)) if value_feeds_the_scores else _with_the_policys_inputs(plan)
    trimmed.forward_pass = plan.forward_pass.for_actions_only()
    return trimmed


def _with_the_policys_inputs(plan: Plan) -> Plan:
    """Return a copy of `plan` that takes only what the policy's tower reads."""
    acting = _copy(plan)
    acting.observations = plan.forward_pass.parts.policy_view
    acting.state_shapes = policy_state(plan.state_shapes)
    memory = plan.spec.memory
    acting.prev_actions = 0 if memory is None else memory.prev_actions
    acting.prev_rewards = 0 if memory is None else memory.prev_rewards
    return acting


def _copy(plan: Plan) -> Plan:
    """`copy.copy` would work the whole plan out anew."""
    copied = object.__new__(Plan)
    vars(copied).update(vars(plan))
    return copied
