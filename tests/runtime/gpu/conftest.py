import pytest
import stand_in

from tilewright.runtime.gpu import cuda, hip, places


@pytest.fixture
def machine():
    """The stand-in's state, for what a real driver does not show."""
    if stand_in.machine is None:
        pytest.skip("it looks inside the stand-in driver")
    return stand_in.machine


@pytest.fixture
def change(machine, monkeypatch):
    """Alters the machine, which Tilewright then meets for the first time."""

    def forget():
        for cached in (cuda._driver, hip._runtime, hip._function, places.gpu_at):
            cached.cache_clear()

    def alter(**attributes):
        for name, value in attributes.items():
            monkeypatch.setattr(machine, name, value)
        forget()

    yield alter
    forget()


@pytest.fixture(autouse=True)
def nothing_is_refused():
    """A test that provokes a refusal clears it."""
    if machine := stand_in.machine:
        machine.calls.clear()
        machine.done.clear()
    yield
    if machine:
        machine.drain_all()
        refusals, machine.refusals, machine.has_faulted = machine.refusals, [], False
        assert not refusals
        assert (machine.thread.contexts, machine.thread.gpu, machine.thread.capture_mode) == ([], 0, 0)
