"""A rank exits cleanly, whatever its last call was."""

from support import output_of, torchrun

# The handlers are registered first, so they are the last code that runs before Python shuts down.
PROGRAM = """
import atexit, sys, threading
from unittest import mock

def report(moment):
    others = [thread.name for thread in threading.enumerate() if thread.daemon]
    sys.stdout.write(f"threads {moment}: {others}\\n")

@atexit.register
def save():
    report("at exit")
    optimizer.save_checkpoint("late")
    report("after a save at exit")
    with mock.patch("threading.Thread.start", side_effect=RuntimeError):  # as in Python 3.12.2
        optimizer.save_checkpoint("later")
    report("after a save without threads")

from support import *

muonshard.init("gloo")
optimizer = bare([zeros(2, 2)])
step(optimizer, gradient_a())
optimizer.save_checkpoint("saves")
torch.distributed.destroy_process_group()
"""


def test_no_thread_outlives_the_exit_handlers_and_one_of_them_may_save(tmp_path):
    """A thread that is inside PyTorch when Python shuts down aborts the process."""
    (tmp_path / "train.py").write_text(PROGRAM)
    output = output_of(torchrun(2, "train.py"), cwd=tmp_path)
    for moment in ("at exit", "after a save at exit", "after a save without threads"):
        assert output.count(f"threads {moment}: []") == 2, output
