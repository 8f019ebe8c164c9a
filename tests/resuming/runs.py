"""Running a loader with an interruption, and without."""

import io

import torch

from tests.support import assert_same, seed_everything

END = "end of epoch"


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def run(loader, epochs):
    """Each batch and each epoch's end, and the state before each of those."""
    events, states = [], [through_a_file(loader.state_dict())]
    for _ in range(epochs):
        for batch in loader:
            events.append(batch)
            states.append(through_a_file(loader.state_dict()))
        events.append(END)
        states.append(through_a_file(loader.state_dict()))
    return events, states


def resumed(make, state, epochs):
    seed_everything(1234)  # a new process has other global generators
    loader = make()
    loader.load_state_dict(state)
    return run(loader, epochs)


def assert_resumes_everywhere(make, remake=None, epochs=2, step=1):
    """From any point, a new loader gives all that was to come, as does one resumed from that."""
    events, states = run(make(), epochs + 1)
    last = [n for n, event in enumerate(events) if event is END][epochs - 1] + 1
    for point in range(0, last + 1, step):
        rest = events[point:]
        again, later_states = resumed(remake or make, states[point], sum(e is END for e in rest))
        assert_same(again, rest)
        for skipped in (0, 1):
            ends = sum(event is END for event in rest[skipped:])
            assert_same(resumed(make, later_states[skipped], ends)[0], rest[skipped:])
