"""Load shedding, on a simulated clock."""

import pytest

from service.inference import scheduler


class Simulation:
    """One queue with a 5 s timeout. It also stands in for the event loop."""

    def __init__(self):
        self.now = 0.0
        self.queue = scheduler.WaitQueue(timeout=5)
        self.rejection_delays = []

    def add_request(self, client_timeout=60):
        self.queue.wait(Request(self, client_timeout))

    def call_soon(self, callback, error):
        callback(error)

    def serve_request(self, seconds):
        """Return whether a request was answered before its client's timeout."""
        taken = self.queue.take_waiters()
        self.now += seconds
        self.queue.shed_waiters()
        return any(not request.is_cancelled() for request in taken)


class Request:
    def __init__(self, simulation, client_timeout):
        self._simulation = simulation
        self._arrival_time = simulation.now
        self._client_timeout = client_timeout

    def wait(self):
        pass

    def is_cancelled(self):
        return self._simulation.now > self._arrival_time + self._client_timeout

    def throw(self, error):
        assert error.status == 503
        self._simulation.rejection_delays.append(self._simulation.now - self._arrival_time)


@pytest.fixture
def simulation(monkeypatch):
    simulation = Simulation()
    monkeypatch.setattr(scheduler, "monotonic", lambda: simulation.now)
    monkeypatch.setattr(scheduler.asyncio, "get_running_loop", lambda: simulation)
    return simulation


@pytest.mark.parametrize("load_factor", [2, 10])
def test_goodput_stays_at_capacity_while_clients_time_out(simulation, load_factor):
    answered_count = 0
    for _ in range(400):
        for _ in range(load_factor):
            simulation.add_request(client_timeout=2)
        answered_count += simulation.serve_request(0.05)
    assert answered_count >= 0.95 * 400


def test_one_slow_item_does_not_shed_the_requests_behind_it(simulation):
    for _ in range(31):
        simulation.add_request()
    assert all(simulation.serve_request(seconds) for seconds in [3, *[0.03] * 30])


def test_slow_backlog_does_not_affect_the_next(simulation):
    for count, seconds in (8, 0.6), (100, 0.03):
        for _ in range(count):
            simulation.add_request()
        assert all(simulation.serve_request(seconds) for _ in range(count))


def test_excess_of_a_burst_is_rejected_early(simulation):
    for _ in range(300):
        simulation.add_request()
    assert 79 <= sum(simulation.serve_request(1 / 16) for _ in range(300)) <= 81
    assert max(simulation.rejection_delays) < 0.5
