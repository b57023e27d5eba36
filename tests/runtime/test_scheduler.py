from collections import defaultdict, deque

from hypothesis import given
from hypothesis import strategies as st

from bringup.kernels.sizes import PAGE
from bringup.runtime.cache import Capacity
from bringup.runtime.request import Request, Sampling
from bringup.runtime.scheduler import Scheduler

STOP = 0


def next_token(history):
    return hash(tuple(history)) % 97


def expected_output(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] == STOP:
            break
    return tokens[len(request.prompt) :]


class Device:
    """Holds tokens where a model would hold keys, so a page shared by mistake changes outputs."""

    def __init__(self):
        self.cells, self.latest = {}, {}

    def run(self, plan):
        sampled = []
        for index, (sequence, start, count, samples) in enumerate(plan.decodes + plan.prefills):
            places = [(sequence.pages[i // PAGE], i % PAGE) for i in range(start + count)]
            decoding = index < len(plan.decodes)
            new = [self.latest[sequence.slot]] if decoding else sequence.tokens[start:][:count]
            self.cells.update(zip(places[start:], new, strict=True))
            if samples:
                self.latest[sequence.slot] = next_token([self.cells[place] for place in places])
                sampled.append(self.latest[sequence.slot])
        return sampled


@given(
    lengths=st.lists(st.tuples(st.integers(1, 130), st.integers(1, 62)), min_size=1, max_size=8),
    capacity=st.builds(Capacity, st.integers(1, 6), st.integers(3, 9)),
    step_tokens=st.integers(6, 200),
    lead=st.integers(0, 1),
    abort_at=st.integers(0, 60),
)
def test_every_request_gets_its_own_output(lengths, capacity, step_tokens, lead, abort_at):
    scheduler, device = Scheduler(capacity, step_tokens), Device()
    requests = [
        Request(i, [i + j for j in range(prompt)], Sampling(new, stop_tokens=frozenset({STOP})))
        for i, (prompt, new) in enumerate(lengths)
    ]
    for request in requests:
        scheduler.add(request)
    outputs, in_flight = defaultdict(list), deque()
    for step in range(5000):
        if step == abort_at:
            scheduler.remove(0)
        plan = scheduler.plan()
        assert plan.rows <= step_tokens
        if not plan.rows and not in_flight:
            break
        if plan.rows:
            in_flight.append((plan.sampled, device.run(plan)))
        if len(in_flight) > (lead if plan.rows else 0):
            for token in scheduler.settle(*in_flight.popleft()):
                outputs[token.request].append(token)

    assert [token.id for token in outputs[0]] == expected_output(requests[0])[: len(outputs[0])]
    for request in requests[1:]:
        *early, last = outputs[request.id]
        assert [token.id for token in (*early, last)] == expected_output(request)
        assert not any(token.finish for token in early)
        assert last.finish == ("stop" if last.id == STOP else "length")

    # Nothing leaked: a prompt that needs every page still runs.
    scheduler.add(Request(99, [1] * (capacity.pages * PAGE - 1), Sampling(1)))
    assert scheduler.plan().rows
