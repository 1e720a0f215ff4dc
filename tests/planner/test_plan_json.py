"""Edited plan JSON is refused, or else is a plan that does what it says."""

import copy
import json
import os
import random
import re

import pytest
from pasted_lines import NUMPY_LINES, plan_of
from support import TESTS

import ggml_nd as nd
from ggml_nd.tools.oracles.comparison import MismatchError

ROUNDS = int(os.environ.get("GGML_ND_FUZZ_ROUNDS", 1000))
VALUES = [None, True, False, 0, 1, 2, 3, -1, 7, 32, 2**31, 2**62, 2**63, -(2**63), 10**40, 1.0, float("nan"), [], {}]
VALUES += [
    "",
    "false",
    "==",
    "<=",
    ">=",
    "B",
    "zz",
    "B*C",
    "B - 9",
    "1//0",
    "B//(C - C)",
    "2**63",
    "a b",
    "\ud800",
    "*/",
]
VALUES += [
    "cont",
    "concat",
    "view",
    "repeat",
    "slice",
    "broadcast",
    "q8_0",
    "f16",
    "cuda",
    [[]],
    [1, 1, 1, 1],
    {"op": "cont"},
]


def edited(plan, path, value):
    document = inner = json.loads(plan.to_json())
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["options", "view"], "false", "view must be true or false"),
        (["options", "threads"], True, "threads must be a whole number"),
        (["options", "veiw"], True, 'unknown key "veiw"'),
        (["version"], True, "version must be a whole number"),
        (["any_shape"], "false", "any_shape must be true or false"),
        (["moves", -2, "step"], 2**63, "step overflows"),
        (["moves", -2, "step"], 0, "does not fit"),
        (["moves", -2, "step"], 1, "do not perform"),
        (["moves", -2, "start"], 0, "do not perform"),
        (["moves", -2, "start"], 4, "does not fit"),
        (["steps", 0, "offset"], 0, "do not perform"),
        (["steps", 0, "offset"], "k", "the size k"),
        (["steps", 0, "strides"], [1, 1, 1, 1], "a stride for each dim"),
        (["steps", -1, "ne"], ["B", 3, 1, 1], "its steps give ne"),
        (["conditions"], [["B", ">=", 2]], "a condition must be"),
        (["conditions"], [[3, "<=", 2]], "can never hold"),
        (["names"], "B", "names must be a list"),
        (["names"], ["B", "B"], "names must list"),
        (["inferred"], "B", "inferred must be"),
        (["copies"], "1", "copies must be a whole number"),
        (["out_shape"], ["B", 4], "out_shape is"),
    ],
)
def test_an_edit_is_refused_by_its_cause(path, value, cause):
    with pytest.raises(nd.GgmlNdError, match=cause):
        nd.Plan.from_json(edited(plan_of("x[:, 1::2]", "B,6"), path, value))


def test_options_must_fit_the_steps():
    for option in ("view", "native"):
        text = edited(nd.plan((2, 3, 4, 5, 6), (4, 2, 0, 3, 1), **{option: True}), ["options", option], False)
        with pytest.raises(nd.GgmlNdError, match=f"{option} is false"):
            nd.Plan.from_json(text)


@pytest.mark.parametrize("shape", ["B,32768,32768", "1,32768,32768", "0,3,4"])
def test_sizes_at_the_limits_load(shape):
    plan = plan_of("x[:, 1:].transpose(1, 2)", shape)
    assert nd.Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(("line", "version"), [("x.T", 1), ("x[:, :8]", 2), ("x[:, k]", 2), ("x.expand(k, -1)", 2)])
def test_the_oldest_version_that_holds_it(line, version):
    plan = plan_of(line, "B,N")
    assert json.loads(plan.to_json())["version"] == version
    assert nd.Plan.from_json(plan.to_json()) == plan


def test_a_repeated_key_is_refused():
    with pytest.raises(nd.GgmlNdError, match="twice"):
        nd.Plan.from_json(nd.plan((2, 3), (1, 0)).to_json().replace('"view": false', '"view": false, "view": true'))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(encoding):
    plan = nd.plan((2, 3), (1, 0))
    assert nd.Plan.from_json(plan.to_json().replace("\n", "\r\n").encode(encoding)) == plan


def test_a_plan_that_starts_with_a_plain_copy_is_explained():
    document = json.loads(nd.plan((2, 3), (1, 0)).to_json())
    document["steps"].insert(0, {"op": "cont"})
    assert "one plain memcpy" in nd.Plan.from_json(json.dumps(document)).explain()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate(document, rng):
    every = list(places(document))
    (owner, key), (other, other_key) = rng.choice(every), rng.choice(every)
    kind = rng.randrange(6)
    if kind == 0:
        del owner[key]
    elif kind == 1 and isinstance(owner, list):
        owner.insert(rng.randrange(len(owner)), copy.deepcopy(owner[key]))
    elif kind == 2 and type(owner[key]) is int:
        owner[key] += rng.choice((-1, 1))
    else:
        owner[key] = copy.deepcopy(other[other_key] if kind < 4 else rng.choice(VALUES))


@pytest.mark.slow
def test_fuzzed_plans_are_refused_or_right():
    lines = [f"B, C, H, W = x.shape\nr = 2\nreturn {line}" for line in NUMPY_LINES]
    texts = [plan_of(line, shape).to_json() for line in lines for shape in ("2,12,4,6", "B,C,H,W")]
    texts += [path.read_text() for path in sorted((TESTS / "fixtures").glob("plan-v*.json"))] * 3
    rng, proven = random.Random(0), 0
    for _ in range(ROUNDS):
        document = json.loads(rng.choice(texts))
        if rng.random() < 0.5:  # or these would give most edits away
            for key in ("in_ne", "out_shape"):
                del document[key]
        for _ in range(rng.choice((1, 1, 2, 3))):
            mutate(document, rng)
        text = json.dumps(document)
        try:
            plan = nd.Plan.from_json(text)
        except nd.GgmlNdError:
            continue
        assert nd.Plan.from_json(plan.to_json()) == plan, text
        assert plan.to_c() and plan.explain(), text
        if re.search(r"\d{5}", text):
            continue
        try:
            proven += plan.verify()
        except nd.GgmlNdError as error:  # no sizes meet its conditions
            assert not isinstance(error, MismatchError), text
    assert proven > ROUNDS // 100
