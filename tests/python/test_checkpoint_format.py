"""The kept save, read by docs/checkpoint-format.md with the safetensors library alone."""

import json
from pathlib import Path

from safetensors.torch import load_file

SAVE = Path(__file__).parents[1] / "data" / "checkpoint"
TYPES = {
    "F32": "torch.float32",
    "F16": "torch.float16",
    "BF16": "torch.bfloat16",
    "U8": "torch.uint8",
}


def test_the_manifest_describes_every_tensor_of_every_file():
    manifest = json.loads((SAVE / "manifest.json").read_text())
    files = {
        f["rank"]: load_file(SAVE / f"rank-{f['rank']:05}.safetensors") for f in manifest["files"]
    }
    found = {}
    for name, record in manifest["tensors"].items():
        for rank, _, offsets, extents in record["parts"]:
            ranges = ",".join(f"{o}:{o + e}" for o, e in zip(offsets, extents, strict=True))
            key = name if extents == record["shape"] else f"[{ranges}]{name}"
            found[key] = tensor = files[rank].pop(key)
            assert (list(tensor.shape), str(tensor.dtype)) == (extents, TYPES[record["dtype"]])
    assert not any(files.values())
    assert int.from_bytes(found["blob"].numpy().tobytes(), "little") == manifest["steps"] == 2
    assert "[0:6,0:20]array/attention" in found
