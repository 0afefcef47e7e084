"""Gradients that stand in for the user's during a step, as for the group option `maximize`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from ._options import Group
from ._slot import gradient_attribute, gradient_of


@contextmanager
def gradients_replaced(gradients: Mapping[torch.Tensor, torch.Tensor | None]) -> Iterator[None]:
    own = [(param, gradient_attribute(param), gradient_of(param)) for param in gradients]
    try:
        for param, attribute, _ in own:
            setattr(param, attribute, gradients[param])
        yield
    finally:
        for param, attribute, gradient in own:
            setattr(param, attribute, gradient)


def negated_gradients(groups: list[Group]) -> dict[torch.Tensor, torch.Tensor]:
    """For `maximize`."""
    negated = {}
    for group in groups:
        for param in group["params"] if group.get("maximize") else ():
            if (gradient := gradient_of(param)) is not None:
                negated[param] = -gradient
    return negated
