"""QKClip beside two service ranks. `first(2)` is the same pair of trainers, embedded."""

import torch.distributed as dist

import muonshard
from attention import Attention, muon, weights
from ranks import first
from ranks_service import EARLY
from support import same


def check_the_service_the_delay_and_early_gradients_change_no_bit():
    def trained(**options):
        attention = Attention()
        optimizer = muon(attention, lr=0.01, gradients="partial", **EARLY | options)
        clip = muonshard.QKClip(attention, optimizer)
        for step in range(3):
            optimizer.zero_grad()
            with optimizer.hand_over():
                attention([100 * step * dist.get_rank(), 0, 150, 0]).backward()
            optimizer.step()
        assert (clip.max_logit, clip.clipped_heads) == (200, 4)
        return weights(attention)

    for delay in (False, True):
        same(trained(delay=delay), trained(delay=delay, process_group=first(2)))
