"""The `muonshard` command of a wheel. It stands apart so that it starts without importing torch."""

import os
import runpy
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def _folders_of(package: str) -> list[Path]:
    spec = find_spec(package)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _follow_pytorch() -> None:
    """Gives a service rank the CUDA libraries that the trainers get from PyTorch's wheel."""
    for path in (file for torch in _folders_of("torch") for file in torch.glob("version.py")):
        version = runpy.run_path(os.fspath(path))
        os.environ["MUONSHARD_PYTORCH"] = version["__version__"]  # for `muonshard info` to show
        if version["cuda"]:
            os.environ.setdefault("MUONSHARD_CUDA_MAJOR", version["cuda"].partition(".")[0])
    # PyTorch too prefers these to what is on LD_LIBRARY_PATH.
    folders = [str(lib) for nvidia in _folders_of("nvidia") for lib in sorted(nvidia.glob("*/lib"))]
    if folders:
        folders.append(os.environ.get("LD_LIBRARY_PATH", ""))
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))


def main() -> None:
    program = Path(__file__).resolve().parents[1] / "muonshard" / "bin" / "muonshard"
    # Python ignores SIGPIPE, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # `plan` asks this Python for the matrices of any family that the program does not know.
    os.environ.setdefault("MUONSHARD_PYTHON", sys.executable)
    _follow_pytorch()
    os.execv(program, [str(program), *sys.argv[1:]])
