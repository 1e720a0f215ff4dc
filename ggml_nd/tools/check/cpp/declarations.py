"""What a file declares outside its functions, and C++'s rules for finding it by name."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from ggml_nd.tools.check.cpp.syntax import Syntax, path_of

Scope: TypeAlias = tuple[str, ...]
_CLASSES = ("struct_specifier", "class_specifier", "union_specifier")
_CONTAINERS = ("translation_unit", "declaration_list", "field_declaration_list", "linkage_specification", "ERROR")
_WRAPPERS = ("init", "pointer", "reference", "array", "parenthesized", "function", "attributed")
_MAX_DEPTH = 40


@dataclass(frozen=True, eq=False)
class Variable:
    """One declarator with its type: a variable, a parameter, a member, a type's alias or a function's head."""

    node: Syntax
    type: Syntax | None
    name: Syntax | None = None
    scope: Scope = ()
    initial: Syntax | None = None
    pointers: int = 0
    is_reference: bool = False
    extents: tuple[Syntax | None, ...] = ()  # of an array
    parameters: Syntax | None = None  # of a function
    qualifiers: frozenset[str] = frozenset()
    after: int = 0  # for an enumerator, how far it follows the one that `initial` belongs to

    @cached_property
    def word(self) -> str:
        return path_of(self.name)[-1] if self.name else ""

    @property
    def is_constant(self) -> bool:
        return bool(self.qualifiers & {"const", "constexpr"})

    @property
    def is_tensor(self) -> bool:
        return self.type is not None and self.type.text.endswith("ggml_tensor") and not self.extents


@dataclass(frozen=True, eq=False)
class CppFunction:
    head: Variable
    scope: Scope
    body: Syntax | None
    templates: tuple[Variable, ...] = ()

    @cached_property
    def parameters(self) -> list[Variable]:
        listed = self.head.parameters.parts if self.head.parameters else []
        return [variables_of(node, self.scope)[0] for node in listed if node.text != "void"]

    @cached_property
    def signature(self) -> tuple[tuple[str, int, bool], ...]:
        """Equal for a prototype and its definition."""
        return tuple(
            (re.sub(r"struct |\s|\w*::", "", p.type.text if p.type else ""), p.pointers, p.is_reference)
            for p in self.parameters
        )

    @property
    def name(self) -> str:
        return "::".join((*self.scope, self.head.word))


@dataclass(frozen=True, eq=False)
class Namespace:
    """Also a class or an enum."""

    path: Scope
    node: Syntax
    bases: tuple[Scope, ...] = ()
    members: list[Variable] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Alias:
    variable: Variable


Entity: TypeAlias = Variable | CppFunction | Namespace | Alias


def _unwrap(variable: Variable, declarator: Syntax | None) -> Variable:
    while declarator is not None and (kind := declarator.type.removeprefix("abstract_")[:-11]) in _WRAPPERS:
        if kind == "init":
            variable = replace(variable, initial=declarator.get("value"))
        elif kind == "pointer":
            variable = replace(variable, pointers=variable.pointers + 1)
        elif kind == "reference":
            variable = replace(variable, is_reference=True)
        elif kind == "array":
            variable = replace(variable, extents=(declarator.get("size"), *variable.extents))
        elif kind == "function":
            variable = replace(variable, parameters=declarator.get("parameters"))
        has_unnamed_inner = kind in ("reference", "parenthesized", "attributed")
        declarator = declarator.get("declarator") or (next(iter(declarator.parts), None) if has_unnamed_inner else None)
    return replace(variable, name=declarator)


def variables_of(declaration: Syntax, scope: Scope) -> list[Variable]:
    words = ("type_qualifier", "storage_class_specifier", "virtual", "virtual_function_specifier")
    qualifiers = frozenset(child.text for child in declaration.children if child.type in words)
    plain = Variable(declaration, declaration.get("type"), scope=scope, qualifiers=qualifiers)
    declarators = declaration.all("declarator")
    variables = [_unwrap(plain, declarator) for declarator in declarators] or [plain]
    for value in declaration.all("default_value") + declaration.all("value"):
        index = max(sum(declarator.start < value.start for declarator in declarators) - 1, 0)
        variables[index] = replace(variables[index], initial=value)
    return variables


class Declarations:
    def __init__(self, root: Syntax) -> None:
        self.root = root
        self.functions: list[CppFunction] = []
        self._entities: dict[Scope, list[Entity]] = defaultdict(list)
        self._usings: dict[Scope, list[tuple[Scope, str, int]]] = defaultdict(list)  # a target, its name here, where
        self._lookups: dict[tuple[Scope, Scope, int], list[Entity]] = {}
        self._defaults = Counter[str]()
        self._add(root, (), (), 0)

    def _add(self, node: Syntax, scope: Scope, templates: tuple[Variable, ...], depth: int) -> None:
        inner: list[Syntax] = []
        if depth > _MAX_DEPTH:
            return
        if node.type in _CONTAINERS:
            inner = node.parts
        elif node.type == "template_declaration":
            templates = tuple(variables_of(part, scope)[0] for part in node["parameters"].parts)
            inner = node.parts[1:]
        elif node.type in ("namespace_definition", *_CLASSES) and node.get("body"):
            scope, inner = self._add_namespace(node, scope), [node["body"]]
        elif node.type == "enum_specifier" and node.get("body"):
            self._add_enum(node, scope)
        elif node.type in ("using_declaration", "namespace_alias_definition") and node.parts:
            target = path_of(node.parts[-1])
            name = node["name"].text if node.get("name") else "" if node.find("namespace") else target[-1]
            self._usings[scope].append((target, name, node.start))
        elif node.type == "alias_declaration":
            self._entities[(*scope, node["name"].text)].append(Alias(variables_of(node["type"], scope)[0]))
        elif node.type in ("declaration", "field_declaration", "function_definition", "type_definition"):
            inner = node.all("type")
            for variable in variables_of(node, scope):
                self._add_variable(variable, templates)
        for part in inner:
            self._add(part, scope, templates if node.type == "template_declaration" else (), depth + 1)

    def _add_namespace(self, node: Syntax, scope: Scope) -> Scope:
        name, clause = node.get("name"), node.find("base_class_clause")
        if name is None and node.type == "namespace_definition":
            return scope
        bases = tuple(path_of(base) for base in clause.parts if base.type != "access_specifier") if clause else ()
        for word in path_of(name) if name else (unnamed_class(node),):
            scope = (*scope, word)
            self._entities[scope].append(Namespace(scope, node, bases))
        if node.find("inline"):
            self._usings[scope[:-1]].append((("", *scope), "", node.start))
        return scope

    def _add_enum(self, node: Syntax, scope: Scope) -> None:
        own = (*scope, node["name"].text) if node.get("name") else scope
        if own != scope:
            self._entities[own].append(Namespace(own, node))
        initial, after = None, -1
        for part in node["body"].parts:
            initial, after = (part["value"], 0) if part.get("value") else (initial, after + 1)
            variable = Variable(
                part, None, part.get("name"), own, initial, qualifiers=frozenset({"const"}), after=after
            )
            for home in {own} if node.find("class", "struct") else {own, scope}:
                self._entities[(*home, variable.word)].append(variable)

    def _add_variable(self, variable: Variable, templates: tuple[Variable, ...]) -> None:
        if variable.name is None:
            return
        *owner, word = path_of(variable.name)
        scope = variable.scope
        if owner:
            classes = [e for e in self._find(tuple(owner), scope, variable.node.start, 0) if isinstance(e, Namespace)]
            scope = classes[0].path if classes else (*scope, *filter(None, owner))
        self._defaults[word] += variable.initial is not None
        entity: Entity = replace(variable, scope=scope)
        if variable.node.type == "type_definition":
            entity = Alias(variable)
        elif variable.parameters is not None:
            entity = CppFunction(variable, scope, variable.node.get("body"), templates)
            self.functions.append(entity)
        elif variable.node.type == "field_declaration" and "static" not in variable.qualifiers:
            for home in self._entities.get(scope, [])[-1:]:
                if isinstance(home, Namespace):
                    home.members.append(variable)
        self._entities[(*scope, word)].append(entity)

    def find(self, name: Scope, scope: Scope, position: int) -> list[Entity]:
        """What `name` means in code at `position` within `scope`: one thing, a set of overloads, or nothing."""
        key = (name, scope, position)
        if key not in self._lookups:
            self._lookups[key] = self._find(name, scope, position, 0)
        return self._lookups[key]

    def _find(self, name: Scope, scope: Scope, position: int, depth: int) -> list[Entity]:
        if name[0] == "":
            name, scope = name[1:], ()
        for length in range(len(scope), -1, -1):
            if found := self.members(scope[:length], name[0], position, depth):
                for word in name[1:]:
                    found = [e for home in self._homes(found, depth) for e in self.members(home, word, position, depth)]
                return found
        # The methods of a class whose header is missing are known by their definitions alone.
        return list(self._entities.get((*scope, *name)) or self._entities.get(name) or []) if len(name) > 1 else []

    def _homes(self, entities: list[Entity], depth: int) -> Iterator[Scope]:
        for entity in entities:
            if isinstance(entity, Namespace):
                yield entity.path
                return
            if isinstance(entity, Alias) and (target := entity.variable).type is not None and depth < _MAX_DEPTH:
                found = self._find(type_path(target.type), target.scope, target.node.start, depth + 1)
                yield from self._homes([other for other in found if other is not entity], depth + 1)

    def members(self, scope: Scope, word: str, position: int, depth: int = 0) -> list[Entity]:
        homes = [home for home in self._entities.get(scope, []) if isinstance(home, Namespace)]
        found = list(self._entities.get((*scope, word), []))
        if not scope or (homes and homes[0].node.type == "namespace_definition"):
            # Outside classes a name counts from its first declaration, though a function's body may follow.
            declared = {e.signature for e in found if isinstance(e, CppFunction) and _start(e) <= position}
            found = [
                e for e in found if _start(e) <= position or (isinstance(e, CppFunction) and e.signature in declared)
            ]
        if depth >= _MAX_DEPTH:
            return found
        for target, name, start in self._usings.get(scope, []):
            if start < position and name in ("", word):
                used = self._find(target, scope, start, depth + 8)
                found += (
                    used
                    if name
                    else [e for home in self._homes(used, depth) for e in self.members(home, word, position, depth + 8)]
                )
        for base in () if found else (base for home in homes for base in home.bases):
            for path in self._homes(self._find(base, scope[:-1], position, depth + 4), depth):
                found += self.members(path, word, position, depth + 4)
        return list(dict.fromkeys(found))

    def is_ever_set(self, variable: Variable) -> bool:
        """Whether code may replace a member's or a global's default, going by its name."""
        return self._times_set[variable.word] > self._defaults[variable.word]

    @cached_property
    def _times_set(self) -> Counter[str]:
        patterns = (r"\b(\w+)\s*(?:[-+*/%|&^]?=(?!=)|<<=|>>=|[({]|\+\+|--)", r"(?:\+\+|--|[(,=]\s*&)\s*(\w+)")
        return Counter(word for pattern in patterns for word in re.findall(pattern, self.root.text))


def _start(entity: Entity) -> int:
    node = entity.head if isinstance(entity, CppFunction) else entity.variable if isinstance(entity, Alias) else entity
    return node.node.start


def unnamed_class(node: Syntax) -> str:
    return f"(class at {node.start})"


def type_path(node: Syntax) -> Scope:
    """The name of a type, without `struct` or `enum`."""
    if node.type in (*_CLASSES, "enum_specifier"):
        return path_of(node["name"]) if node.get("name") else (unnamed_class(node),)
    return path_of(node)
