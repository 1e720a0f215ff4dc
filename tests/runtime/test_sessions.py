"""Programs with entries and state: their sessions in Python, their C, and its runner."""

import json
import shutil

import gguf
import numpy as np
import pytest
from compiled_c import STRICT, ggml_flags
from ports import attempt, build, results_of_calls
from support import TESTS, run, tool

import ggml_nd as nd

torch = pytest.importorskip("torch")
pytest.importorskip("generators")
from streams import STREAMS, ids  # noqa: E402
from torch_ports import Net, assert_main_is_right, assert_right, assert_session_is_right, wanted_of_calls  # noqa: E402

from ggml_nd.tools.port.generating import in_pieces  # noqa: E402


def program_of(module, calls):
    return nd.from_torch(module, [nd.Call(*call) for call in calls])


@pytest.mark.parametrize("name", ["causal_convolution", "recurrent_cell", "slots"])
def test_streams(name, tmp_path):
    module, calls = STREAMS[name]()
    program, others = program_of(module, calls), [(entry, (x * 2 + 1,)) for entry, (x,) in calls[::-1] * 2]
    if name != "recurrent_cell":
        others += [("forward", (calls[0][1][0].narrow(-1 if "conv" in name else 0, 0, 1),))]
    assert_session_is_right(session := program.session(), module, others)
    with pytest.raises(nd.GgmlNdError, match="cannot rewind: it has no cache"):
        session.rewind(0)
    program.save(folder := tmp_path / "port")
    assert_main_is_right(main := build(folder, "c++", is_old=True), folder, module, others)
    assert_main_is_right(main, folder, module, others, "vulkan", tolerance=5e-3)
    if name == "slots":
        status, text, _ = results_of_calls(main, folder / "model.gguf", others * 4, "vulkan")
        assert status == 2 and "an index holds 64, outside 0 to 63" in text


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    module, calls = STREAMS["encoder_and_decoder"]()
    module.places = torch.nn.Embedding(1400, 16).requires_grad_(False)
    (program := nd.Program(in_pieces(program_of(module, calls)._entries))).save(
        folder := tmp_path_factory.mktemp("translator") / "port"
    )
    others = [
        ("encode", ids(1)),
        *(("decode", ids(n)) for n in (1, 1, 300, 2)),
        ("encode", ids(40)),
        ("decode", ids(1)),
    ]
    return module, program, folder, others


def test_sessions_are_independent_and_survive_errors(translator):
    module, program, _, calls = translator
    first, second, wanted = program.session(capacity=305), program.session(capacity=8), wanted_of_calls(module, calls)
    with pytest.raises(nd.GgmlNdError, match="decode needs memory: call encode first"):
        first.decode(*ids(1))
    for (entry, inputs), results in zip(calls, wanted):
        second.reset()
        second.encode(source=ids(3)[0])
        second.decode(*ids(8))
        with pytest.raises(nd.GgmlNdError, match="index is out of range"):
            getattr(first, entry)(np.array([[50]]))
        assert_right(found if (found := getattr(first, entry)(*inputs)) is not None else [], results)
    with pytest.raises(nd.GgmlNdError, match="the cache is full: this call needs a capacity of 306, not 305"):
        first.decode(*ids(1))
    with pytest.raises(nd.GgmlNdError, match="cannot rewind to 306"):
        first.rewind(306)
    first.rewind(2)
    assert_right(first.decode(*calls[3][1]), wanted_of_calls(module, [*calls[:3], calls[5], calls[3]])[-1])
    with pytest.raises(AttributeError, match="only encode, decode"):
        first.forward(*ids(1))


def test_entries_share_weights_and_functions(translator):
    module, _, folder, _ = translator
    assert sorted(nd.load_gguf(folder / "model.gguf")) == sorted(module.state_dict())
    source = (folder / "model.c").read_text()
    assert (
        source.count("static struct ggml_tensor * embedding(")
        == source.count("cached_attention(ctx, &m->layers[i]")
        == 1
    )


@pytest.mark.parametrize(("is_old", "device", "tolerance"), [(False, "cpu", 1e-5), (True, "vulkan", 5e-3)])
def test_main_makes_calls(translator, is_old, device, tolerance):
    module, _, folder, calls = translator
    assert_main_is_right(main := build(folder, is_old=is_old), folder, module, calls, device, tolerance=tolerance)
    listed = [*calls[:4], ("rewind", ([2],)), calls[4], ("reset", ()), *calls[:2]]
    _, text, found = results_of_calls(main, folder / "model.gguf", listed, device, "--generate", "5")
    assert_right([found["call.5.output.0"]], wanted_of_calls(module, [*calls[:3], calls[4]])[-1], tolerance)
    fed = [*calls[:2], *(("decode", (torch.tensor([[token]]),)) for token in found["tokens"][:-1].tolist())]
    assert found["tokens"].tolist() == [x[0].argmax() for x in wanted_of_calls(module, fed)[1:]], text
    assert len(gguf.GGUFReader(main.with_name("out.gguf")).fields["ggml_nd.seconds"].contents()) == len(listed) + 5
    again = [calls[0], ("decode", ids(800)), ("rewind", ([0],)), ("decode", ids(1000))]
    assert is_old or results_of_calls(main, folder / "model.gguf", again)[0] == 0
    assert "needs the strings ggml_nd.calls" in attempt(main, folder / "model.gguf", {"input.0": np.zeros(1, "i4")})[1]


def test_the_runner_under_the_sanitizers(translator, tmp_path):
    folder, flags = translator[2], ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *STRICT]
    sources = [TESTS / "c" / "runner_test.c", folder / "model.c"]
    run([tool("cc"), *flags, "-I", folder, *sources, *ggml_flags(), "-lm", "-pthread", "-o", tmp_path / "test"])
    run([tmp_path / "test", folder / "model.gguf"])


def test_a_graph_that_grows_with_the_past(tmp_path):
    def forward(m, x):
        m.rows = torch.cat([m.rows, x])
        return m.rnn(m.rows)[1]

    module, calls = Net(forward, rnn=torch.nn.GRU(2, 3)), [("forward", (torch.randn(1, 1, 2),)) for _ in range(40)]
    module.rows = torch.zeros(0, 1, 2)
    program_of(module, calls[:3]).save(folder := tmp_path / "port")
    assert_main_is_right(build(folder), folder, module, calls)


def test_an_old_value_is_read_before_it_is_replaced_on_vulkan(tmp_path):
    def forward(m, x):
        y, m.before = m.layers(x) + m.before, x
        return y

    module = Net(forward, layers=torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3)))
    module.before, calls = torch.zeros(3), [("forward", (torch.randn(3),)) for _ in range(3)]
    program_of(module, calls).save(folder := tmp_path / "port")
    assert_main_is_right(build(folder, is_old=True), folder, module, calls, "vulkan", tolerance=5e-3)


def test_other_state_keeps_a_cache_from_rewinding():
    class Summing(torch.nn.Module):
        def forward(self, x):
            self.rows = x if self.rows is None else torch.cat([self.rows, x])
            self.total = x.sum() + (0 if self.total is None else self.total)
            return self.rows * self.total

    module = Summing()
    module.rows = module.total = None
    with pytest.raises(nd.GgmlNdError, match="cannot rewind: forward also changes total"):
        nd.from_torch(module, torch.randn(2, 3)).session().rewind(0)


def test_a_port_of_version_2(tmp_path):
    """It builds and runs, and it counts as unedited."""
    folder = shutil.copytree(TESTS / "fixtures" / "port-v2", tmp_path / "port")
    assert json.loads((folder / ".ggml-nd-port.json").read_text())["version"] == 2
    assert run([build(folder), folder / "model.gguf", folder / "sample.gguf", tmp_path / "out.gguf"]).count(": ok") == 3
    program_of(*STREAMS["recurrent_cell"]()).save(folder)
