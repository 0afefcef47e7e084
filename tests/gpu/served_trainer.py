"""A PyTorch trainer beside a service rank, on one GPU if need be, checked against the CPU.

mpirun -n 1 python tests/gpu/served_trainer.py cuda : -n 1 muonshard serve
"""

import sys

import torch

import muonshard

device = torch.device(sys.argv[1])
muonshard.init()
torch.manual_seed(0)
weights = [
    torch.nn.Parameter(torch.zeros(shape, device=device)) for shape in [(4, 200, 520), (300, 300)]
]
optimizer = muonshard.Muon(
    weights, lr=1, weight_decay=0, momentum=0, method="gram_ns", share_gpus=True
)
expected = [torch.zeros(weight.shape) for weight in weights]
if device.type == "cuda":
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
for _ in range(3):
    gradients = [torch.randn(weight.shape) for weight in weights]
    for weight, gradient, total in zip(weights, gradients, expected, strict=True):
        weight.grad = gradient.to(device)
        total -= muonshard.orthogonalize(gradient, "gram_ns")
    optimizer.step()
for weight, total in zip(weights, expected, strict=True):
    torch.testing.assert_close(weight.detach().cpu(), total, rtol=0, atol=0.15 * total.std().item())
assert optimizer.stats()["owned_matrices"] == 0
print(f"three served steps on {device} match the CPU's")
