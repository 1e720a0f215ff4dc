"""State as people write it: kept as PyTorch keeps it, or refused by name."""

import copy
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
from ports import build, results_of_calls

import ggml_nd as nd

torch = pytest.importorskip("torch")
from torch_ports import Net, assert_main_is_right, assert_right, assert_session_is_right, program_of, results_of  # noqa: E402

nn, randn, cat = torch.nn, torch.randn, torch.cat


@dataclass(slots=True)
class Slotted:
    total: object


class Holder:
    last = None


def counting(m, x):
    m.steps += x.shape[0]
    return x * m.steps


def remembering(m, x):
    before, m.holder.last = m.holder.last, x.sum(0)
    return x if before is None else x - before


def accumulating(m, x):
    old = m.sums[0].clone()
    m.sums[0].add_(x[0])
    return x + m.sums[0], old


def swapping(m, x):
    m.sums[0], m.sums[1] = m.sums[1], m.sums[0]
    return x * m.sums[0], m.sums[1]


def in_a_listed_module(m, x):
    m.listed[0].steps += 2
    return x + m.listed[0].steps


def sliding(m, x):
    seen = x if m.holder.last is None else cat([m.holder.last, x])
    m.holder.last = seen[-4:]
    return seen * 2


def prepending(m, x):
    m.rows = cat([x, m.rows])
    return m.rows.cumsum(0)


def appending_to_a_start(m, x):
    before, m.rows = m.rows, cat([cat([m.rows, x]), -x])
    return before.sum(0), m.rows


def appending_columns(m, x):
    m.holder.last = x.T if m.holder.last is None else cat([m.holder.last, x.T], 1)
    return m.holder.last.tanh()


def appending_unread(m, x):
    before, m.rows = m.rows, cat([m.rows, x.sin()])
    return before * 3


def keeping_integers(m, x):
    m.holder.last = x.argmax(1) if m.holder.last is None else cat([m.holder.last, x.argmax(1)])
    return m.rows[m.holder.last % 2]


def keeping_nan(m, x):
    before, m.sums[0] = m.sums[0], x[0].sqrt()
    return before.relu()


def keeping_the_peak(m, x):  # only inputs that are longer than the example's change either
    m.peak, m.longest = torch.maximum(m.peak, x.abs().sum()), max(m.longest, x.shape[0])
    return x / m.peak + m.longest


def delaying(m, x):
    m.queue.append(x[0])
    return m.queue.popleft() + 1


def in_slots(m, x):
    m.slotted.total = m.slotted.total + x[0]
    return x * m.slotted.total


def with_a_lazy_table(m, x):
    m.holder.last = torch.arange(3.0).exp() if m.holder.last is None else m.holder.last
    m.history, m.steps = [x * m.holder.last], m.steps + 1
    return m.history[0] + m.steps


def stateful(function):
    members = {
        "holder": Holder(),
        "history": [],
        "sums": [torch.zeros(3), torch.ones(3)],
        "listed": [Net(None, steps=0)],
    }
    model = Net(function, steps=-1, rate=1.0, is_first=True, **members)
    model.rows, model.peak, model.longest = torch.arange(6.0).view(2, 3), torch.tensor(30.0), 8
    model.queue, model.slotted = deque(torch.zeros(3) for _ in range(20)), Slotted(torch.ones(3))
    return model


KEPT = [counting, remembering, accumulating, swapping, in_a_listed_module, sliding, prepending, appending_to_a_start]
KEPT += [
    appending_columns,
    appending_unread,
    keeping_integers,
    keeping_nan,
    keeping_the_peak,
    delaying,
    in_slots,
    with_a_lazy_table,
]


@pytest.mark.parametrize("function", KEPT)
def test_state_is_kept(function, tmp_path):
    torch.manual_seed(0)
    model = stateful(function)
    before = copy.deepcopy(model)
    program = nd.from_torch(model, [nd.Call("forward", randn(n, 3)) for n in (3, 2)])
    calls = [("forward", (randn(n, 3),)) for n in (1, 5, 2, 29, *[2] * 18)]
    assert (model.steps, model.holder.last, model.history, model.listed[0].steps) == (-1, None, [], 0)
    assert all(map(torch.equal, [*model.sums, model.rows], [*before.sums, before.rows]))
    assert_session_is_right(session := program.session(), model, calls)
    session.reset()
    assert_session_is_right(session, model, calls[::-1])
    program.save(folder := tmp_path / "port")
    assert_main_is_right(build(folder), folder, model, calls)


def listing(m, x):
    m.history.append(x)
    return x + 1


def calibrating(m, x):
    m.holder.last = x[0].clone() if m.holder.last is None else m.holder.last
    return x - m.holder.last


def averaging(m, x):
    m.holder.last = x if m.holder.last is None else (m.holder.last + x) / 2
    return m.holder.last


def keeping_the_greatest(m, x):  # zeros would do in place of None, as long as some input is positive
    m.holder.last = x.amax() if m.holder.last is None else torch.maximum(m.holder.last, x.amax())
    return x - m.holder.last


def through_data(m, x):
    m.rows.data = m.rows + x + 1
    return m.rows * 2


def counting_in_a_list(m, x):
    m.counts[0] = max(m.counts[0], x.shape[0])
    return x * m.counts[0]


def decaying(m, x):
    m.rate *= 0.5
    return x * m.rate


def flagging(m, x):
    was_first, m.is_first = m.is_first, False
    return x + 1 if was_first else x


def alternating(m, x):
    m.steps += 1
    return x + 1 if m.steps % 2 else x


@pytest.mark.parametrize("make", [randn, torch.zeros])
@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (listing, "attribute history.* fixed number of tensors"),
        (calibrating, "attribute holder.last"),
        (averaging, "attribute holder.last.* treats None there as neither empty nor zeros"),
        (keeping_the_greatest, "attribute holder.last"),
        (through_data, "does it write through .data"),
        (decaying, "attribute rate.* only a module's tensors and ints"),
        (flagging, "attribute is_first"),
        (alternating, "one graph cannot serve all calls of forward"),
    ],
)
def test_other_changes_are_refused_by_name(function, problem, make):
    model = stateful(function)
    with pytest.raises(nd.GgmlNdError, match=problem):
        nd.from_torch(model, [nd.Call("forward", make(2, 3)) for _ in range(2)])
    assert (model.steps, model.holder.last, model.history, model.rate, model.is_first) == (-1, None, [], 1, True)


def test_an_int_that_only_other_sizes_change_is_refused():
    with pytest.raises(nd.GgmlNdError, match=r"attribute counts\[0\]"):
        nd.from_torch(Net(counting_in_a_list, counts=[50]), [nd.Call("forward", randn(n)) for n in (2, 3)])


def test_a_setter_that_the_example_gives_the_first_value():
    class Voice(nn.Module):
        def choose(self, speaker):
            self.speaker = speaker

        def say(self, x):
            return x * self.speaker

    model = Voice()
    model.speaker = torch.tensor([0])
    session = nd.from_torch(model, [nd.Call("choose", torch.tensor([0])), nd.Call("say", randn(2))]).session()
    assert_session_is_right(
        session, model, [("say", (randn(2),)), ("choose", (torch.tensor([7]),)), ("say", (randn(2),))]
    )


def test_a_parameter_is_never_written():
    model = Net(lambda m, x: x * m.w.data.mul_(0.5), w=torch.ones(3))
    with pytest.raises(nd.GgmlNdError, match="changes its parameter w"):
        program_of(model, (randn(3),))
    assert model.w.tolist() == [1, 1, 1]


def test_state_that_no_example_changes_needs_no_calls():
    program = program_of(model := stateful(keeping_the_peak), (randn(2, 3),), [(0,)])
    for x in (100 * randn(20, 3), randn(1, 3)):
        assert_right(program(x), results_of(model, [x]))


def test_a_branch_that_later_calls_take_is_an_error_there():
    def forward(m, x):
        m.steps += 1
        return x * (2 if m.steps > 4 else 1)

    program = program_of(stateful(forward), (randn(3),))
    assert [program(torch.ones(3))[0] for _ in range(5)] == [1] * 5
    with pytest.raises(nd.GgmlNdError, match="n_past <= 4 does not hold"):
        program(torch.ones(3))


@pytest.mark.parametrize("as_calls", [False, True])
def test_a_lazy_table_or_a_record_is_no_state(as_calls, tmp_path):
    def forward(m, x):
        m.holder.last = torch.arange(3.0).exp() if m.holder.last is None else m.holder.last
        m.history, m.rows, m.longest, m.peak = [x * m.holder.last], m.rows.clone(), x.shape[0], torch.tensor(30.0)
        m.history[0] += m.rows[0] * m.longest + m.peak
        return m.history[0]

    model = stateful(forward)
    program = nd.from_torch(model, [nd.Call("forward", randn(3))] if as_calls else (randn(3),))
    assert_right(program(x := randn(3)), results_of(model, [x]))
    program.save(tmp_path)
    assert "void model_build(" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize(
    "function",
    [
        lambda _, cache, x: cache.index_copy_(1, torch.tensor([1]), x).sum(1),
        lambda _, cache, x: cache[0].relu_() + x[0],
        lambda _, cache, x: (cache * 1, cache.zero_(), x * 2)[::2],
    ],
)
def test_an_input_is_written_in_place(function, tmp_path):
    model, cache, x = Net(function), torch.tensor([[1.0, -2, 3], [-4, 5, 6]]), randn(2, 1)
    program, ours, theirs = program_of(model, (randn(2, 3), randn(2, 1))), cache.numpy().copy(), cache.clone()
    assert_right(program(ours, x), results_of(model, [cache, x]))
    model(theirs, x)
    program.save(folder := tmp_path / "port")
    _, text, found = results_of_calls(build(folder), folder / "model.gguf", [("forward", (cache, x))])
    assert ours.tolist() == found["call.0.input.0"].tolist() == theirs.tolist() != cache.tolist(), text
    with pytest.raises(nd.GgmlNdError, match="needs a writable array"):
        program(np.frombuffer(bytes(24), "f4").reshape(2, 3), x)


@pytest.mark.parametrize(
    ("calls", "problem"),
    [
        ([nd.Call("decode", randn(3))], "Net has no method 'decode'"),
        ([nd.Call("forward", (randn(3), 1)), nd.Call("forward", (randn(3), 2))], "differ in more than their tensors"),
        ([nd.Call("forward", {"y": randn(3)})], "do not fit forward"),
    ],
)
def test_bad_calls(calls, problem):
    with pytest.raises(nd.GgmlNdError, match=problem):
        nd.from_torch(Net(lambda _, x, n=1: x * n), calls)
