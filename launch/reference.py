"""Writes docs/reference from the docstrings and the public headers. It imports neither.

A docstring is Markdown, with three additions. A line that ends in a colon, above indented lines of
`name: meaning`, becomes a table, which shows the signature's defaults. Lines from `>>>` on are a
doctest. A path under docs/ becomes a link.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src/python/muonshard"
NOTE = "<!-- launch/reference writes this page. Edit the {} and run it again. -->"

# The page's sections, with the names that `muonshard` exports.
TOPICS = {
    "The optimizer": ("Muon", "Balance", "orthogonalize", "latest_checkpoint"),
    "Models": ("param_groups", "ParamGroups", "register_module", "UnsureWarning"),
    "Layouts": ("Sharded", "Local", "Replicated", "megatron_layouts"),
    "Launching": ("init", "Ranks", "Preemption"),
    "QK-clip": ("QKClip", "QKLayer", "QKRows"),
    "Errors": ("Error", "ArgumentError"),
}
Definition = ast.ClassDef | ast.FunctionDef

# ---- Python ----


@cache
def statements(module: Path) -> list[ast.stmt]:
    path = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
    return ast.parse(path.read_text(encoding="utf-8")).body


def find(module: Path, name: str) -> tuple[Path, ast.AST] | None:
    """What `name` stands for in a module, and where it is. Follows the package's own imports."""
    for node in statements(module):
        if isinstance(node, Definition) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and node.level:
            package = [module, *module.parents][node.level - module.is_dir()]
            source = package.joinpath(*(node.module or "").split("."))
            first, _, rest = name.partition(".")
            for alias in (each for each in node.names if (each.asname or each.name) == first):
                return find(source, name) if node.module else find(source / alias.name, rest)
        elif isinstance(node, ast.Assign):
            sides = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for target, value in zip(*sides, strict=False):
                if ast.unparse(target) == name:
                    return module, value
    return None


def members(module: Path, node: ast.ClassDef) -> dict[str, tuple[Path, ast.FunctionDef]]:
    """The methods of a class and of its bases in the package."""
    found: dict[str, tuple[Path, ast.FunctionDef]] = {}
    for base in filter(None, (find(module, ast.unparse(base)) for base in node.bases)):
        assert isinstance(base[1], ast.ClassDef)
        found |= members(base[0], base[1])
    for item in node.body:
        if isinstance(item, ast.FunctionDef):
            if not re.search(r"(?m)^@\w+\.(setter|deleter)$", ast.unparse(item)):
                found[item.name] = module, item
        elif static := re.fullmatch(r"(\w+) = staticmethod\((.*)\)", ast.unparse(item)):
            function = find(module, static[2])
            assert function and isinstance(function[1], ast.FunctionDef)
            found[static[1]] = function[0], function[1]
    return found


def arguments(module: Path, node: Definition) -> dict[str, str]:
    """Each argument's default, or "" if it has none. A `*` marks where keywords begin."""
    pairs: list[tuple[str, ast.expr | None]]
    if isinstance(node, ast.ClassDef):
        if constructor := members(module, node).get("__init__"):
            return arguments(*constructor)
        fields = (item for item in node.body if isinstance(item, ast.AnnAssign))
        pairs = [(ast.unparse(field.target), field.value) for field in fields]
    else:
        given = node.args
        defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
        pairs = [(a.arg, d) for a, d in zip(given.args, defaults, strict=True) if a.arg != "self"]
        if given.vararg or given.kwonlyargs:
            pairs.append(("*" + (given.vararg.arg if given.vararg else ""), None))
        pairs += [(a.arg, d) for a, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
        pairs += [("**" + given.kwarg.arg, None)] if given.kwarg else []

    def shown(default: ast.expr) -> str:
        value = (find(module, ast.unparse(default)) or (module, default))[1]
        return ast.unparse(default if isinstance(value, Definition) else value).replace("'", '"')

    return {name: shown(default) if default else "" for name, default in pairs}


def table(title: str, body: str, defaults: dict[str, str]) -> str:
    rows = [" ".join(row.split()).split(": ", 1) for row in re.split(r"\n(?=\S)", body)]
    has_defaults = title.startswith("Arg") and any(
        defaults.get(name) for names, _ in rows for name in names.split(", ")
    )
    lines = [["Argument" if title == "Args" else "Name", "Default", "Meaning"], ["---"] * 3]
    for names, meaning in rows:
        listed = names.split(", ")
        values = ", ".join(f"`{defaults[name]}`" for name in listed if defaults.get(name))
        lines.append([", ".join(f"`{name}`" for name in listed), values, meaning])
    text = "\n".join(f"| {' | '.join(line if has_defaults else line[::2])} |" for line in lines)
    return text if title == "Args" else f"**{title}**\n\n{text}"


def markdown(docstring: str, defaults: dict[str, str]) -> Iterator[str]:
    for block in docstring.split("\n\n"):
        if block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif block.startswith(" "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        else:
            if section := re.fullmatch(r"([^\n]+):\n( .*)", block, re.S):
                block = table(section[1], textwrap.dedent(section[2]), defaults)
            yield re.sub(r"docs/([\w/-]+\.md)(#[\w-]+)?", r"[\1](../\1\2)", block)


def entry(name: str, module: Path, node: ast.AST, depth: int = 3) -> Iterator[str]:
    assert isinstance(node, Definition)
    defaults, docstring = arguments(module, node), ast.get_docstring(node) or ""
    yield f"{'#' * depth} `{name}`"
    # A class without documented arguments, such as one that the library makes, shows no call.
    is_called = isinstance(node, ast.FunctionDef) or "\nArgs:" in docstring
    if is_called and "property" not in map(ast.unparse, node.decorator_list):
        listed = ", ".join(f"{key}={value}" if value else key for key, value in defaults.items())
        call = textwrap.fill(f"{name}({listed})", 100, subsequent_indent="    ")
        yield f"```py\n{call}\n```"
    yield from markdown(docstring, defaults)
    if isinstance(node, ast.ClassDef):
        for member, (home, method) in members(module, node).items():
            if not member.startswith("_") and ast.get_docstring(method):
                yield from entry(f"{name}.{member}", home, method, depth + 1)


def python_page() -> Iterator[str]:
    yield "# Python reference"
    yield NOTE.format("docstrings")
    yield (
        "Examples assume `import torch` and `import muonshard`. Every rank that shares the\n"
        "optimizer must make a *collective* call, in the same order.\n"
        "[How it works](../how-it-works.md) explains owners, holders and service ranks."
    )
    yield "\n".join(
        f"- {topic}: " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        for topic, names in TOPICS.items()
    )
    for topic, names in TOPICS.items():
        yield f"## {topic}"
        for name in names:
            found = find(PACKAGE, name)
            assert found, f"muonshard has no {name}"
            yield from entry(name, *found)
    for module in sorted((PACKAGE / "integrations").glob("[!_]*.py")):
        yield f"## `muonshard.integrations.{module.stem}`"
        for node in statements(module):
            if isinstance(node, Definition) and not node.name.startswith("_"):
                yield from entry(node.name, module, node)


# ---- C ----

BOILERPLATE = (
    r"#ifdef __cplusplus\n.*\n#endif|#(include|ifndef|endif).*|#define (\w+_H|MUON_API .*)$"
)
# A function, a type or a macro, at the start of a line.
DECLARED = r"^(?:MUON_API|static inline) [^(]*?(\w+)\(|^(?:typedef .*?|\} )(\w+);|^#define (\w+)"
FUNCTION_TYPE = r"^typedef \w+ \(\*(\w+)\)"


def prose(comment: str) -> str:
    """A comment as Markdown. What is indented in it stays as it is."""
    lines = re.sub(r"(?m)^(/\*| \*(?!/)) ?|\s*\*/$", "", comment).splitlines()
    names = r"`[^`]*`|(\b(?:muon|MUON)_\w+(?:\.\w+)*(?:\(\))?)"
    return "\n".join(
        "  " + line
        if line.startswith(" ")
        else re.sub(names, lambda found: f"`{found[1]}`" if found[1] else found[0], line)
        for line in lines
    )


def header_section(path: Path) -> Iterator[str]:
    text = re.sub(f"(?m)^(?:{BOILERPLATE})", "", path.read_text(encoding="utf-8"))
    yield f"## `muonshard/{path.name}`"
    # A declaration ends at an empty line, or where the next one's comment begins.
    for chunk in filter(None, map(str.strip, re.split(r"\n\n|\n(?=/\*)", text))):
        if title := re.fullmatch(r"/\* ---- (.*) ---- \*/", chunk):
            yield f"### {title[1].rstrip('.')}"
            continue
        end = chunk.index("*/") + 2 if chunk.startswith("/*") else 0
        comment, code = chunk[:end], chunk[end:].strip()
        if names := list(map("".join, re.findall(f"{DECLARED}|{FUNCTION_TYPE}", code, re.M))):
            yield "#### " + ", ".join(f"`{name}`" for name in names[:2]) + ", …" * (len(names) > 2)
        if code:
            code = code.replace("MUON_API ", "")
            # Arguments stay lined up without the macro.
            code = re.sub(r"(?m)(?<=,\n) {9}(?= {10})", "", code) if "MUON_API" in chunk else code
            yield "```c\n" + re.sub(r" +\\\n +", " ", code) + "\n```"
        if comment:
            yield prose(comment)


def c_page() -> Iterator[str]:
    yield "# C reference"
    yield NOTE.format("headers")
    yield "These are the public headers. [The C API](../c-api.md) shows how the calls fit together."
    headers = (ROOT / "include/muonshard").glob("*.h")
    for path in sorted(headers, key=lambda path: (path.stem != "muonshard", path)):
        yield from header_section(path)


def pages() -> dict[Path, str]:
    blocks = {"python.md": python_page(), "c.md": c_page()}
    return {ROOT / "docs/reference" / name: "\n\n".join(b) + "\n" for name, b in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
