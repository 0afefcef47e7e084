"""`floor` and `tolerance`, as a user gives them."""

import pytest
import torch

import muonshard
from support import bare, noise, step, zeros


def with_singular_values(values):
    left, right = (torch.linalg.qr(noise(s, s, len(values)).double()).Q for s in (80, 150))
    return (left * torch.tensor(values, dtype=torch.float64, device=left.device) @ right.T).float()


@pytest.mark.parametrize("floor", [3.3e-4, 2.3e-5])
def test_a_floor_lifts_a_direction_that_the_default_leaves_small(floor):
    gradient = with_singular_values([1, 1.01 * floor, *[0.003] * 78])
    assert torch.linalg.svdvals(muonshard.orthogonalize(gradient)).min() < 0.5
    weight = zeros(80, 150)
    step(bare([weight], ns_coefficients=None, floor=floor), gradient)
    for update in (muonshard.orthogonalize(gradient, floor=floor), weight.detach()):
        assert (torch.linalg.svdvals(update) - 1).abs().max() < 0.02


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"floor": 1e-5}, "floor is 1e-05"),
        ({"floor": 0}, "floor is 0"),
        (
            {"floor": 3.3e-4, "ns_steps": 8},
            "gram_ns, which the steps or coefficients select, takes no floor",
        ),
        ({"floor": 3.3e-4, "method": "streaming_power"}, "streaming_power takes no floor"),
    ],
)
def test_a_floor_that_cannot_be_met_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        muonshard.orthogonalize(noise(0, 4, 4), **options)
    with pytest.raises(ValueError, match=cause):
        step(bare([zeros(4, 4)], ns_coefficients=None, **options), noise(0, 4, 4))
