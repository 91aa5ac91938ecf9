"""The scripts in tests/cases/causes, and checking a diagnosis against a script's label.

`# ORIGIN` and `# CAUSE` mark the statements that are a right answer. A label may have:

    phase, step, op, kind   of the origin
    sample                  the index of the first of `samples`
    says, never             patterns that the report must and must not hold, outside the source
    warns, onset            the codes of which one must be given, and the first and last step for it
"""

import ast
import re
import tomllib

from programs import CASES

FOLDER = CASES / "causes"
LABELS = tomllib.loads((FOLDER / "cases.toml").read_text())
FRAMEWORKS = r"gymnasium|stable_baselines3|transformers|accelerate|lightning|torch\.compile"
SOURCES = {name: (FOLDER / f"{name}.py").read_text() for name in LABELS}
ON_A_STACK = [name for name, source in SOURCES.items() if re.search(FRAMEWORKS, source)]
ON_TORCH_ALONE = [name for name in LABELS if name not in ON_A_STACK]


def marked(source, mark):
    lines = {n for n, text in enumerate(source.splitlines(), 1) if f"  # {mark}" in text}
    simple = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    spans = [range(one.lineno, one.end_lineno + 1) for one in simple if not hasattr(one, "body")]
    return lines.union(*(span for span in spans if not lines.isdisjoint(span)))


def check_case(name, python, folder, **environment):
    label, source = LABELS[name], SOURCES[name]
    result = python.run(folder, source.replace("  # CAUSE", ""), **environment)
    why, text = result.why, str(result.why)
    assert why.verdict == label["verdict"], text
    if why.verdict == "harmed":
        assert why.origin["line"] in marked(source, "ORIGIN"), text
        for key in {"phase", "step", "op", "kind"} & label.keys():
            assert str(why.origin[key]).rstrip("_") == str(label[key]).rstrip("_"), text
        finding = why.to_dict()
    elif "warns" in label:
        first, last = label.get("onset", (0, float("inf")))
        given = [
            w for w in why.warnings if w["code"] in label["warns"] and first <= w["step"] <= last
        ]
        assert given, text
        finding = given[0]
        assert result.stderr.count(f"step {finding['step']} [{finding['code']}]") == 1
    else:
        assert [one["code"] for one in why.warnings] == [], text
        return
    if lines := marked(source, "CAUSE"):
        assert finding["cause"]["file"] == str(folder / "train.py"), text
        assert finding["cause"]["line"] in lines, text
    if "sample" in label:
        assert [one["index"] for one in finding["samples"][:1]] == [label["sample"]], text
    said = " ".join(re.sub(r"(?m)^ *\d* *\|.*", "", text).split())
    assert [one for one in label.get("says", []) if not re.search(one, said, re.I)] == [], text
    assert [one for one in label.get("never", []) if re.search(one, said, re.I)] == [], text
