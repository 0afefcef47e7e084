"""A stack of small matrices takes shortcuts, which must give the bits that each gets alone."""

import pytest
import torch
from torch import nn

import muonshard
from support import noise, same, step

STEPS = 3  # the first is measured, and takes fewer shortcuts


def trained(weights, gradients, **options):
    params = [nn.Parameter(weight) for weight in weights]
    group = {key: options.pop(key) for key in ("split", "interleaved") if key in options}
    optimizer = muonshard.Muon([{"params": params, **group}], lr=0.1, **options)
    for own in gradients:
        step(optimizer, *own)
    return torch.stack([param.detach() for param in params])


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (3, 7), (20, 12), (2, 300), (40, 50)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum_on": "owners"},
        {"delay": True},
        {"hyperball": True},
        {"cautious": True},
        {"normalize": "rows"},
        {"floor": 2.3e-5},
        {"method": "streaming_power"},
    ],
    ids=str,
)
def test_a_stack_gives_the_bits_of_its_matrices(shape, options):
    weights, gradients = noise(0, 37, *shape), noise(1, STEPS, 37, *shape)
    gradients[:, 3] = 0
    gradients[1:, 17] = 0
    gradients[:, 20] *= 1e-30
    alone = trained(weights.clone(), gradients, **options)
    same(trained([weights.clone()], gradients[:, None], **options)[0], alone)


def test_a_stack_may_have_gaps_and_any_order_of_dimensions():
    weights, gradients = noise(0, 5, 9, 4, 6), noise(1, STEPS, 5, 9, 4, 6)
    alone = trained(weights.flatten(0, 1).clone(), gradients.flatten(1, 2))
    for order in [(0, 1, 2, 3), (1, 0, 3, 2), (3, 2, 1, 0)]:
        room = torch.empty([weights.shape[d] + 1 for d in order])[1:, 1:, 1:, 1:]
        param = nn.Parameter(room.permute(order).copy_(weights))  # each order is its own inverse
        optimizer = muonshard.Muon([{"params": [param], "cut": "stack"}], lr=0.1)
        for gradient in gradients:
            step(optimizer, gradient)
        same(param.detach().flatten(0, 1), alone)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_blocks_of_a_split_give_the_bits_of_matrices(interleaved):
    def fused(blocks):
        return (blocks.transpose(-3, -2) if interleaved else blocks).flatten(-3, -2).clone()

    weights, gradients = noise(0, 3, 10, 4, 6), noise(1, STEPS, 3, 10, 4, 6)
    alone = trained(weights.flatten(0, 1).clone(), gradients.flatten(1, 2))
    split = trained([fused(weights)], fused(gradients)[:, None], split=10, interleaved=interleaved)
    same(split[0], fused(alone.view_as(weights)))
