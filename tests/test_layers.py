"""The architecture, as rules that the source must keep. docs/architecture.md gives the reasons."""

import ast
import graphlib
import re
import tomllib

import pytest
from programs import ROOT

# A room may import only those before it.
ROOMS = {
    "nandbg": ["_base", "_format", "_store", "_reading", "_diagnosis", "_render", "_replay"],
    "tracer": [
        *("_compat", "_torch", "_journal", "_measure", "_probes", "_lineage", "_inquiry"),
        *(
            "_capture",
            "_harm",
            "_hooks",
            "_frameworks",
            "_types",
            "_assembly",
            "_session",
            "_api",
            "__init__",
        ),
    ],
    "repl": [
        *("_language", "_sql", "_show", "_context", "_answers"),
        *("_help", "_commands", "_shell", "_prompt", "_api", "__init__"),
    ],
}
PARTS = ("tracer", "daemon", "repl")
TIES = ("_cli", "_boot", "__init__", "__main__")  # in nandbg: only these may import the parts
LEAF = "nandbg._boot.nandbg_imports"  # it imports nothing, since it has to run in any Python
MAX_LOOSE_MODULES = 14


def name_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "nandbg" else ("nandbg", *parts))


FILES = {name_of(file): file for part in ("nandbg", *PARTS) for file in (ROOT / part).rglob("*.py")}
TREES = {name: ast.parse(file.read_text()) for name, file in FILES.items()}


def nodes(kind, under="nandbg.", but=()):
    chosen = [name for name in TREES if name.startswith(under) and not name.startswith(but)]
    assert chosen
    return [(n, node) for n in chosen for node in ast.walk(TREES[n]) if isinstance(node, kind)]


def imported_by(module):
    """Wherever the import stands: at the top, in a function, or under TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(name):
    while name and name not in FILES and f"{name}.__init__" not in FILES:
        name = name.rpartition(".")[0]
    return name if name in FILES or not name else f"{name}.__init__"


# The package's own file is read for its version and its path, and loads the rest lazily.
IMPORTS = {
    module: {module_of(name) for name in imported_by(module)} - {"", "nandbg.__init__", module}
    for module in FILES
}


def place(module):
    _, first, *rest = module.split(".")
    return (first, rest[0]) if first in PARTS else ("nandbg", first)


def may_import(module, other):
    (part, room), (other_part, other_room) = place(module), place(other)
    if other == LEAF or (part == "nandbg" and room in TIES):
        return True
    if part != other_part:
        return other_part == "nandbg" and other_room not in TIES
    return part == "daemon" or (
        other_room in ROOMS[part] and ROOMS[part].index(other_room) <= ROOMS[part].index(room)
    )


def test_a_room_imports_only_those_before_it():
    wrong = [(one, other) for one in FILES for other in IMPORTS[one] if not may_import(one, other)]
    assert wrong == []


def test_every_room_has_its_place_in_the_order():
    found = {place(module) for module in FILES if place(module)[0] != "daemon"}
    listed = {(part, room) for part in ROOMS for room in ROOMS[part]}
    assert found == listed | {("nandbg", tie) for tie in TIES}


def test_there_is_no_import_cycle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(FILES)


@pytest.mark.parametrize("part", ["nandbg", *PARTS])
def test_few_modules_lie_loose(part):
    assert len(list((ROOT / part).glob("*.py"))) <= MAX_LOOSE_MODULES


def test_only_the_tracer_and_the_replay_import_torch():
    ties = tuple(f"nandbg.{tie}" for tie in (*TIES, "_replay"))
    others = [module for module in FILES if not module.startswith(("nandbg.tracer.", *ties))]
    assert [m for m in others for name in imported_by(m) if name.split(".")[0] == "torch"] == []


def test_the_tracer_reaches_no_database():
    reached, waiting = set(), [module for module in FILES if place(module)[0] == "tracer"]
    while waiting:
        reached.add(module := waiting.pop())
        waiting += IMPORTS[module] - reached
    assert [module for module in reached if place(module)[1] == "_reading"] == []
    texts = [node.value for _, node in nodes(ast.Constant, "nandbg.tracer.")]
    assert [text for text in texts if re.search(r"\bSELECT\b", str(text))] == []


def test_only_one_package_reads_the_tables_under_the_views():
    writers = ("nandbg._format.", "nandbg.daemon.")
    texts = nodes(ast.Constant, but=("nandbg._reading.", *writers))
    assert {name for name, node in texts if re.search(r"\braw\.[a-z{]?", str(node.value))} == set()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_torch_s_private_names_are_in_one_room():
    compat, pythons = "nandbg.tracer._compat.", ("_getframe", "_replace", "_asdict")
    used = {
        (name, node.attr)
        for name, node in nodes(ast.Attribute, "nandbg.tracer.", but=compat)
        if is_private(node.attr) and node.attr not in pythons and ast.unparse(node.value) != "self"
    }
    imported = {
        (module, name)
        for module in FILES
        for name in imported_by(module)
        if name.startswith("torch.") and any(map(is_private, name.split(".")))
        if not module.startswith(compat)
    }
    assert used | imported == set()


def test_the_operating_system_is_in_one_place():
    calls = "uname|fork|getuid|setsid|posix_fallocate|register_at_fork|symlink|readlink"
    names = rf"fcntl\..*|sys\.platform|socket\.AF_UNIX|signal\.SIG(HUP|KILL|QUIT)|os\.({calls})"
    used = nodes(ast.Attribute, but="nandbg._base.platform")
    assert {name for name, node in used if re.fullmatch(names, ast.unparse(node))} == set()


def test_the_tracer_drops_no_error_without_logging_it():
    calls = nodes(ast.Call, "nandbg.tracer.")
    assert [name for name, call in calls if "suppress" in ast.unparse(call.func)] == []
    broad = [
        (name, ast.unparse(handler))
        for name, handler in nodes(ast.ExceptHandler, "nandbg.tracer.")
        if handler.type is None or "Exception" in ast.unparse(handler.type)
    ]
    assert broad
    assert [one for one in broad if not re.search(r"log_swallowed|\.fail\(|raise", one[1])] == []


def test_every_class_says_what_it_is_for():
    described = [(name, one.name, ast.get_docstring(one)) for name, one in nodes(ast.ClassDef)]
    assert [one[:2] for one in described if not one[2]] == []


def test_no_text_or_list_is_multiplied_by_a_truth():
    def is_truth(node):
        is_named_so = re.match(r"(\w+\.)*_?(is_|has_|bool\()", ast.unparse(node))
        return is_named_so or isinstance(node, ast.Compare | ast.BoolOp)

    def is_sequence(node):
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        return is_text or isinstance(node, ast.JoinedStr | ast.List | ast.Tuple)

    products = [(name, one) for name, one in nodes(ast.BinOp) if isinstance(one.op, ast.Mult)]
    found = [(n, ast.unparse(p)) for n, p in products if is_sequence(p.left) and is_truth(p.right)]
    assert found == []


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {name.removesuffix(".__init__") for name in FILES if name.endswith(".__init__")}
    assert set(listed) == packages | {"tracer"}
