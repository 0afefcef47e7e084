"""What QKClip adds to a step of a Llama on one thread: the least CPU time of each part.

PYTHONPATH=src/python python tests/bench/qk_clip.py [--tokens 512 2048]
"""

import argparse
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import muonshard

WIDTH, HEADS, KV_HEADS = 1024, 8, 2


def milliseconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 2048, 4096])
    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
    )
    model = LlamaForCausalLM(config)
    attention = model.model.layers[0].self_attn
    optimizer = muonshard.Muon(muonshard.param_groups(model))
    clip = muonshard.QKClip(model, optimizer, recompute=False)
    for length in parser.parse_args().tokens:
        tokens = torch.randint(256, (1, length))
        query, key = (torch.randn(1, length, n, WIDTH // HEADS) for n in (HEADS, KV_HEADS))
        maxima = torch.randn(1, HEADS, length)
        parts = {
            "forward and backward": lambda t=tokens: model(t, labels=t).loss.backward(),
            "measure": lambda q=query, k=key: clip.measure(
                attention, q.transpose(1, 2), k.transpose(1, 2), is_causal=True
            ),
            "record": lambda m=maxima: clip.record(attention, m),
        }
        for name, work in parts.items():
            print(f"{length} tokens, {name}: {milliseconds(work):.3f} ms")
    optimizer.step()
    print(f"optimizer.step(): {milliseconds(optimizer.step):.3f} ms")

    # Timed inside the step, whose own noise is larger, and which leaves the caches cold.
    follow, times = clip._follow, []
    clip._follow = lambda engine: times.append(milliseconds(lambda: follow(engine), 1))
    for name, logit in {"no head": 1.0, "every head": 101.0}.items():
        times.clear()
        for _ in range(3):
            clip.record(attention, torch.full([HEADS], logit))
            optimizer.step()
        print(f"the clip of {name}: {min(times):.3f} ms")


main()
