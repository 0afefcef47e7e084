"""The ctypes declarations say what the C headers say."""

import ctypes
import re
import subprocess
import weakref

import torch

import muonshard
from muonshard._binding import abi, checkpoint_abi, qk_clip_abi
from muonshard._binding.device import DTYPES, Allocator
from muonshard._binding.library import SIGNATURES
from muonshard._checkpoints.save import ELEMENTS
from support import ROOT

HEADERS = "".join(
    re.sub(r"/\*.*?\*/", "", (ROOT / "include/muonshard" / name).read_text(), flags=re.S)
    for name in ("muonshard.h", "checkpoint.h", "qk_clip.h")
)
SHORT = {"float": "F", "bfloat": "BF", "int": "I", "uint": "U", "bool": "BOOL"}


def structure_claims():
    for name, kind in (vars(abi) | vars(checkpoint_abi) | vars(qk_clip_abi)).items():
        if ctypes.Structure in getattr(kind, "__bases__", ()):
            c_name = "muon" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), name)
            yield f"sizeof({c_name}) == {ctypes.sizeof(kind)}"
            for field, _ in kind._fields_:
                yield f"offsetof({c_name}, {field}) == {getattr(kind, field).offset}"
                yield f"sizeof((({c_name} *)0)->{field}) == {getattr(kind, field).size}"
            body = re.search(rf"struct {c_name} {{(.*?)}} {c_name};", HEADERS, re.S)[1]
            yield f"{body.count(';')} == {len(kind._fields_)} /* fields of {c_name} */"


def c_spelling(dtype):
    kind, rest = re.fullmatch(r"torch\.([a-z]+)(.*?)(?:fn)?", str(dtype)).groups()
    return SHORT[kind] + rest.upper()


def enumeration_claims():
    prefixes = ("METHOD", "SPECTRAL", "CUT", "SCALE", "DEVICE", "TRANSPORT", "POLICY", "PLACEMENT")
    for prefix in (*prefixes, "NORMALIZE"):
        for value, name in enumerate(getattr(abi, prefix)):
            yield f"MUON_{prefix}_{name.upper()} == {value}"
    yield from (f"MUON_ERROR_{n.upper()} == {value}" for value, n in enumerate(abi.STATUS) if value)
    yield from (f"MUON_{c_spelling(dtype)} == {value}" for value, dtype in enumerate(DTYPES))
    yield from (f"MUON_ELEMENT_{c_spelling(d)} == {value}" for value, d in enumerate(ELEMENTS))
    yield from (f"MUON_QK_{n.upper()} == {value}" for value, n in enumerate(qk_clip_abi.QK))


def test_structures_and_enumerations_match_the_headers():
    claims = [*structure_claims(), *enumeration_claims()]
    source = "#include <muonshard/checkpoint.h>\n"
    source += "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    command = ["cc", "-fsyntax-only", "-I", ROOT / "include", "-xc", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert len(claims) > 300


def test_functions_take_as_many_arguments_as_in_the_headers():
    for name, (_, *arguments) in SIGNATURES.items():
        declared = re.search(rf"\bmuon_{name}\((.*?)\);", HEADERS, re.S)[1]
        assert len(arguments) == (0 if declared == "void" else declared.count(",") + 1), name


def test_the_package_has_the_version_of_the_library():
    assert f'version = "{muonshard.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_the_allocator_keeps_a_block_until_it_is_released(monkeypatch):
    blocks = []
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: blocks.append(empty(*a, **k)) or blocks[-1])
    table = Allocator(torch.device("cpu")).table
    address = table.allocate(None, 1000)
    assert (address, blocks[0].nbytes) == (blocks[0].data_ptr(), 1000)
    block = weakref.ref(blocks.pop())
    assert block() is not None
    table.release(None, address)
    assert block() is None
