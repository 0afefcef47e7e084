"""Makes the changes that docs/contributing.md walks through, with the page's own code."""

import re

from pages import ROOT, blocks

PAGE = "docs/contributing.md"
HEADER = "include/muonshard/muonshard.h"
PYTHON = "src/python/muonshard"


def follow(checkout):
    text = (ROOT / PAGE).read_text()
    field, rule, check, copy, method = blocks(PAGE, "c")

    def quoted(code):
        assert f"`{code}`" in text, f"the page no longer says {code}"
        return code

    def edit(path, pattern, change):
        """`change` takes the first match. The page must have sent the reader to this file."""
        file = checkout / path
        assert f"{file.name}`" in text, f"the page no longer names {path}"
        source, count = re.subn(pattern, lambda m: change(m[0]), file.read_text(), count=1)
        assert count, f"{path} has no {pattern}: mend {PAGE} and this test"
        file.write_text(source)

    def before(path, pattern, code):
        edit(path, pattern, lambda found: code + found)

    def after(path, pattern, code):
        edit(path, pattern, lambda found: found + code)

    def count_one_more(path, lead):
        edit(path, rf"(?<={lead})\d+", lambda number: str(int(number) + 1))

    # Adding a rule.
    before(HEADER, r"\} muon_parameter;", field)
    before("src/rule/rule.c", r"static void \(\*const rules\[\]\)", rule)
    after("src/rule/rule.c", r"rules\[\]\)[^}]*", ", decay_power")
    after("src/rule/rule.c", r"muon_rules_check\(.*\n.*\n", check)
    after("src/optimizer/describe.c", r"void fill_record\((?s:.*?)q->cautious.*\n", copy)
    entry = quoted('("decay_power", c_double)')
    after(f"{PYTHON}/_binding/abi.py", r"class Parameter\((?s:.*?)(?=\n    \)\n)", f" {entry},")
    after(f"{PYTHON}/_options.py", r"\nRULES = \(", '"decay_power", ')
    argument = quoted('decay_power=_positive(group, "decay_power")')
    after(f"{PYTHON}/_options.py", r"def template_of\((?s:.*?)update_rms=.*,", f" {argument},")
    after(f"{PYTHON}/_optimizer.py", r"update_rms: float .*,", " decay_power: float | None = None,")
    after(f"{PYTHON}/_optimizer.py", r"options\.stated\(", "decay_power=decay_power,")
    drawn = "  p->decay_power = draw(t, 3) / 2.0;\n"
    after("tests/ranks/property.c", r"p->cautious = draw.*\n", drawn)

    # Adding a method.
    before(HEADER, r"\n\} muon_method;", f", {quoted('MUON_METHOD_CUBIC')}")
    (checkout / quoted("src/method/cubic.c")).write_text(method)
    after("src/method/frame.h", "extern const muon_method_entry ", f"{quoted('muon_cubic')}, ")
    entry = quoted("[MUON_METHOD_CUBIC] = &muon_cubic")
    after("src/method/recipe.c", r"muon_methods\[\] = \{", f"{entry}, ")
    count_one_more("src/method/recipe.c", "METHODS == ")
    count_one_more("src/plan/profile.h", "define MUON_PROFILE_METHODS ")
    after(f"{PYTHON}/_binding/abi.py", r"\nMETHOD = \([^)]*", ', "cubic"')
    after("tests/unit/method/harness.c", r"all_methods\[METHOD_COUNT\][^}]*", ", MUON_METHOD_CUBIC")
    count_one_more("tests/unit/method/harness.h", "define METHOD_COUNT ")
    count_one_more("tests/ranks/property.c", r"\(muon_method\)draw\(t, ")
