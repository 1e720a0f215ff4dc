"""What `port` refuses, with its advice: state that no attribute holds, unsound checkpoints and ops that it lacks."""

import json
import re
import subprocess

import gguf
import pytest
from ports import build

import ggml_nd as nd

torch = pytest.importorskip("torch")
from torch_ports import Net, assert_right, program_of, results_of  # noqa: E402

nn, randn = torch.nn, torch.randn


def test_state_outside_the_module_is_refused():
    calls = []
    with pytest.raises(nd.GgmlNdError, match="other results when it is called again"):
        program_of(Net(lambda _, x: calls.append(1) or x * len(calls)), (randn(3),))


def test_a_container_that_forbids_changes_is_left_alone():
    class Frozen(dict):
        def update(self, *_):
            raise TypeError

    model = Net(lambda m, x: x * m.config["scale"], config=Frozen(scale=2))
    assert program_of(model, (torch.ones(2),))(torch.ones(2)).tolist() == [2, 2] and model.config == {"scale": 2}


@pytest.fixture
def checkpoint(tmp_path):
    from ggml_nd.tools.port.sources import allow_torchvision

    allow_torchvision()
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(**sizes, vocab_size=9)).save_pretrained(tmp_path / "bert")

    def edited(**changes):
        path = tmp_path / "bert" / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return f"hf:{tmp_path / 'bert'}"

    return edited


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, "would be random: classifier.weight, classifier.bias"),
        ({"num_hidden_layers": 2}, "would be random: encoder.layer.1.attention"),
        ({"architectures": ["BertForSorcery"]}, "is a BertForSorcery, and transformers has no such class"),
    ],
)
def test_a_checkpoint_that_would_give_random_values(cli, checkpoint, tmp_path, changes, problem):
    status, _, errors = cli("port", checkpoint(**changes), "-o", tmp_path / "port", "--shape", "input_ids=1,4")
    assert status == 2 and problem in errors and not (tmp_path / "port").exists()


def test_weights_that_are_missing_but_not_read_do_no_harm(cli, checkpoint, tmp_path):
    source = checkpoint(architectures=["BertForSequenceClassification"])
    assert cli("port", f"{source}:bert", "-o", tmp_path / "port", "--shape", "input_ids=1,4")[0] == 0


GELU = """import torch
def net():
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4)), 2 * torch.randn(8, 16)
"""


def test_a_wrong_gelu_passes_neither_port_nor_main(cli, tmp_path):
    (tmp_path / "net.py").write_text(GELU)
    folder = tmp_path / "port"
    assert cli("port", f"{tmp_path}/net.py:net", "-o", folder)[0] == 0
    keys = gguf.GGUFReader(folder / "sample.gguf").fields
    assert 1e-5 <= keys["ggml_nd.tolerance"].contents() * 1.01 < 1e-4 < keys["ggml_nd.gpu_tolerance"].contents() < 0.02
    statuses = []
    for function in ("ggml_gelu_erf", "ggml_gelu"):
        (folder / "model.c").write_text((folder / "model.c").read_text().replace("ggml_gelu_erf", function))
        command = [build(folder), folder / "model.gguf", folder / "sample.gguf", tmp_path / "out.gguf"]
        statuses.append(subprocess.run(command, capture_output=True).returncode)
    assert statuses == [0, 1]

    supplied = 'import ggml_nd.functional as F\nOPS = {"aten.gelu": lambda ctx, x: F.gelu(x, approximate="tanh")}'
    (tmp_path / "net.py").write_text(GELU + supplied)
    status, output, _ = cli("port", f"{tmp_path}/net.py:net", "-o", tmp_path / "other")
    assert status == 1 and "differs is 1 (GELU)" in output


def in_a_helper(x):
    return x.lgamma()


def looping(x):
    return torch.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), x))[1]


# A function, a part of its line, and what supplies the op that it is refused for.
LACKING = {
    "in a helper": (in_a_helper, "x.lgamma()", lambda ctx, x: x * 0),
    "a loop": (looping, "torch.while_loop(", lambda ctx, test, body, given, more: (given[0] + 1, given[1].sin())),
    "on complex numbers": (
        lambda x: torch.complex(x, x * 0).tan().real,
        ".tan()",
        lambda ctx, z: (z.real.tan(), z.imag),
    ),
    "a second result": (
        lambda x: torch.native_layer_norm(x, (3,), None, None, 0.1)[1],
        "native_layer_norm",
        lambda ctx, x, *_: (x, x.mean(-1, keepdim=True), x[:, :1]),
    ),
    "another type's bits": (
        lambda x: x.view(torch.int32) * 0,
        "x.view(torch.int32)",
        lambda ctx, x, _: x.int(),
    ),
}


@pytest.mark.parametrize("name", LACKING)
def test_a_refusal_names_the_models_line_and_a_key_that_works(name):
    function, line, supplied = LACKING[name]
    model, x = Net(lambda _, x: function(x)), torch.ones(2, 3)
    with pytest.raises(nd.GgmlNdError) as refusal:
        program_of(model, (x,))
    assert re.search(rf"test_port_refusals\.py:\d+: .*{re.escape(line)}", str(refusal.value))
    key = re.search(r'OPS = \{"([\w.]+)"', str(refusal.value))[1]
    assert_right(program_of(model, (x,), ops={key: supplied})(x), results_of(model, [x]))


def test_no_key_is_advised_where_none_would_help():
    with pytest.raises(nd.GgmlNdError) as refusal:
        program_of(Net(lambda _, x: x * x.sum().item()), (randn(3),))
    assert "steers the model" in str(refusal.value) and "OPS" not in str(refusal.value)
