"""Records the layers that carry a state from token to token: short convolutions, linear attention and scans."""

import numpy as np

from warmlm.kernels.backend import native
from warmlm.kernels.plan.nodes import Node, PlanRefused
from warmlm.kernels.plan.program import Addresses
from warmlm.kernels.plan.recorder import Recorder, Recurrence, StateUpdate, numbers_of

_UNKNOWN = "it updates its recurrent state in a way that plans lack"


def record_convolution(recorder: Recorder, node: Node) -> Addresses:
    """Record a depthwise convolution over the state, which holds the latest inputs, and the new input."""
    window = recorder.addresses(node.inputs[0])
    weights = numbers_of(node.inputs[1])
    taps, channels = window.shape[1], window.shape[-1]
    is_depthwise = weights.shape == (channels, taps, 1) and node.shape == (1, 1, channels)
    if not is_depthwise or not 1 < taps <= native().plan.MAX_TAPS:
        raise PlanRefused("it has a convolution that is not short and depthwise")
    states = [each for each in recorder.values if each.name == "State"]
    state = next((each for each in states if np.array_equal(recorder.values[each], window[:, :-1])), None)
    if state is None:
        raise PlanRefused(_UNKNOWN)

    # The kernel also adds the bias and applies SiLU, if nothing else reads the values before those.
    last = node
    bias = np.zeros(channels, np.float32)
    adds = _sole_reader(recorder, last, "Add")
    if adds and not adds.inputs[1].varies:
        last = adds
        bias = numbers_of(adds.inputs[1]).reshape(-1)
    activates = _sole_reader(recorder, last, "SiLU")
    terms = np.column_stack([weights[:, :, 0], bias])
    recurrence = native().plan.convolution(recorder.tier, terms, activates is not None)
    output = _step(recorder, recurrence, state, [window[:, -1]], node)
    recorder.states[_slot(state)] = StateUpdate(recurrence, window[:, 1:])
    recorder.values[activates or last] = output
    return output


def record_linear_attention(recorder: Recorder, node: Node) -> Addresses:
    state, *sources = node.inputs
    operands = [recorder.addresses(source) for source in sources]
    _, keys, values, decays, *strengths = operands
    key_heads, key_size = keys.shape[-2:]
    heads, value_size = values.shape[-2:]
    shape = (heads, key_heads, key_size, value_size, decays.size // heads, bool(strengths))
    recurrence = native().plan.linear_attention(recorder.tier, *shape)
    output = _step(recorder, recurrence, state, operands, node)
    # Nothing may read the new state, so one address can stand for all of it.
    recorder.states[_slot(state)] = StateUpdate(recurrence, np.broadcast_to(recorder.program.cache((1,)), state.shape))
    return output


def record_next_state(recorder: Recorder, node: Node) -> Addresses:
    return recorder.states[_slot(node.inputs[0].inputs[0])].result


def record_scan(recorder: Recorder, node: Node) -> Addresses:
    state, factor, addend = node.inputs
    recurrence = native().plan.elementwise_scan(recorder.tier, node.size)
    output = _step(recorder, recurrence, state, [recorder.addresses(factor), recorder.addresses(addend)], node)
    recorder.states[_slot(state)] = StateUpdate(recurrence, output)
    return output


def find_scan(new_state: Node) -> None:
    """If a state's new value is `factor * state + addend`, as in Mamba 1, make that one node, a scan."""
    total = new_state.unshaped()
    if total.name != "Add":
        return
    for product, addend in (total.inputs, reversed(total.inputs)):
        factors = product.unshaped().inputs if product.unshaped().name == "Multiply" else []
        for state, factor in zip(factors, reversed(factors), strict=True):
            if state.unshaped().name == "State" and state.size == total.size:
                total.name = "ElementwiseScan"
                total.inputs = [state.unshaped(), factor, addend]
                return


def check_states(recorder: Recorder, new_states: list[Node]) -> list[Recurrence]:
    """Return each slot's kernel, after checking that it leaves the state that the model does."""
    recurrences = []
    for slot, node in enumerate(new_states):
        update = recorder.states.get(slot)
        if update is None or not np.array_equal(update.result.reshape(-1), recorder.addresses(node).reshape(-1)):
            raise PlanRefused(_UNKNOWN)
        recurrences.append(update.recurrence)
    return recurrences


def _sole_reader(recorder: Recorder, node: Node, name: str) -> Node | None:
    readers = recorder.readers[node]
    return readers[0] if len(readers) == 1 and readers[0].name == name else None


def _slot(state: Node) -> int:
    if state.name != "State":
        raise PlanRefused(_UNKNOWN)
    return int(state.parameters[0])


def _step(recorder: Recorder, recurrence: Recurrence, state: Node, inputs: list[Addresses], node: Node) -> Addresses:
    if _slot(state) in recorder.states:
        raise PlanRefused(_UNKNOWN)
    return recorder.program.step(native().plan.recurrent(recurrence, _slot(state)), inputs, node.shape)
