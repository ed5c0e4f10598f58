"""What `multi_input` says of a part that it is not given."""

import pytest
from gymnasium import spaces

import twinrl
from tests.models import VECTOR, build


@pytest.mark.parametrize("options", [{"inputs": {"items": "mlp"}}, {"share": ["user", "items"]}])
def test_naming_the_candidates_says_that_the_head_encodes_them(options):
    space = spaces.Dict(user=VECTOR, items=spaces.Sequence(VECTOR))
    head = {"type": "parametric_q", "candidates_key": "items"}
    with pytest.raises(twinrl.SpecError, match=r"does not see a part 'items'.*`candidate_encoder`"):
        build({"encoder": {"type": "multi_input", **options}, "head": head}, space, spaces.Discrete(32))
