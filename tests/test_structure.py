"""What keeps the package easy to find one's way in. import-linter holds the order of its folders."""

import ast
import graphlib
import re
from collections import Counter

import pytest
from support import ROOT

import ggml_nd.functional  # noqa: F401 (it fills the table)
from ggml_nd.frontends.source import operation_names
from ggml_nd.tensor.table import OPERATIONS


@pytest.fixture(scope="module")
def modules():
    paths = sorted((ROOT / "ggml_nd").rglob("*.py"))
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths)
    return {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in zip(names, paths)}


def named_modules(tree, modules):
    """The modules that a module names anywhere: at its top, in a function, for annotations, or in a string."""
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module, aliases, level):
                assert level == 0, "a relative import would escape this test"
                yield from (name if (name := f"{module}.{x.name}") in modules else module for x in aliases)
            case ast.Import(aliases):
                yield from (x.name for x in aliases)
            case ast.Constant(str(text)) if "." in text:
                yield text


def assert_no_circle(modules):
    imports = {name: set(named_modules(tree, modules)) & set(modules) - {name} for name, tree in modules.items()}
    graphlib.TopologicalSorter(imports).prepare()


def test_no_imports_form_a_circle(modules):
    assert_no_circle(modules)


@pytest.mark.parametrize("code", ["import p.a", "def f():\n    from p import a", "import_module('p.a')"])
def test_a_circle_is_found(code):
    with pytest.raises(graphlib.CycleError):
        assert_no_circle({"p.a": ast.parse("from p.b import f"), "p.b": ast.parse(code)})


def test_a_class_name_means_one_thing(modules):
    names = Counter(node.name for tree in modules.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_comments_and_the_guide_name_exist():
    sources = [*(ROOT / "ggml_nd").rglob("*.py"), *(ROOT / "tests").rglob("*.py"), *(ROOT / "scripts").rglob("*.py")]
    for file in [*(ROOT / "ggml_nd").rglob("*.py"), ROOT / "docs" / "development.md"]:
        for name in re.findall(r"\b[a-z_/]+\.py\b", file.read_text(encoding="utf-8")):
            assert any(path.match(name) for path in sources), f"{file} names {name}"


def test_explain_can_tell_that_each_operation_takes_a_tensor():
    known = {*operation_names.TENSORS, *operation_names.TYPED_TENSORS, "tensors", "equation"}
    for family in ("tensor", "functional"):
        roles = {name: operation_names.roles_of(family, name) for name in OPERATIONS[family]}
        assert roles and [name for name, own in roles.items() if own and own[0] not in known] == []
