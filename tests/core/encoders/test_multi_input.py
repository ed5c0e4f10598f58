"""What `multi_input` says of a part that it is not given."""

import pytest
from gymnasium import spaces

import twinrl
from tests.models import VECTOR, build


@pytest.mark.parametrize("options", [{"inputs": {"legal": "mlp"}}, {"share": ["user", "legal"]}])
def test_naming_the_mask_says_that_it_never_reaches_the_encoder(options):
    space = spaces.Dict(user=VECTOR, legal=spaces.MultiBinary(3))
    with pytest.raises(twinrl.SpecError, match=r"does not see a part 'legal'.*action mask"):
        build({"encoder": {"type": "multi_input", **options}, "mask_key": "legal"}, space)
