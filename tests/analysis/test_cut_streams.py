"""The streams that an engine's end cuts off have failed, whatever its log says of them."""

import pytest

from agent.analysis.account.cut_streams import CutStreams
from agent.reading.engine_state import EngineState
from agent.reading.inputs import Witnessed
from parsers.events import Finished, Ready, Refused, Starting, Stopped


class Engine:
    def __init__(self):
        self.state = EngineState()
        self.state.apply(Starting())
        self.state.apply(Ready())
        self._watch = CutStreams(self.state, notice=5)

    def at(self, now, streams, *inputs, is_refusing=False):
        for each in inputs:
            self.state.apply(each)
        self._watch.update(streams, now, is_refusing=is_refusing)
        outcomes = self.state.clients_outcomes
        return outcomes.successes, outcomes.failures


@pytest.mark.parametrize("end", [Starting(), Stopped(), Witnessed()])
def test_streams_that_the_log_never_ends_have_failed(end):
    engine, is_refusing = Engine(), end == Witnessed()
    engine.at(0, 5)
    engine.at(0.25, 2, Finished(e2e=1))
    assert engine.at(0.5, 0) == (1, 0)
    assert engine.at(2, 0, end, is_refusing=is_refusing) == (1, 4)
    assert engine.at(3, 0, is_refusing=is_refusing) == (1, 4)


def test_streams_that_ended_or_were_left_long_before_have_not():
    engine = Engine()
    engine.at(0, 2)
    assert engine.at(1, 0, Finished(e2e=1), Finished(e2e=1), Stopped()) == (2, 0)
    engine = Engine()
    engine.at(0, 2)
    assert engine.at(60, 0, Stopped()) == (0, 0)


@pytest.mark.parametrize(
    ("end", "outcomes"),
    [
        ([Starting()], (1, 3)),
        ([Refused(2, "server_error"), Starting()], (1, 3)),
        ([Stopped()], (4, 0)),
    ],
)
def test_the_200_of_a_stream_is_taken_back_unless_the_engine_stopped_in_order(end, outcomes):
    engine = Engine()
    engine.at(0, 3, *[Finished()] * 4, Witnessed(open_streams=3))
    assert engine.at(1, 0, *end, Witnessed()) == outcomes
