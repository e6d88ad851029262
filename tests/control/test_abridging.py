"""Reports that leave out what the server has."""

import msgspec
import pytest
from sqlalchemy import delete

from agent.control.storage import ingest, workers
from agent.control.storage.schema import metadata
from agent.schema.abridging import Abridger
from agent.schema.histogram import Histogram
from agent.schema.report import REPORT_VERSION, Receipt, Report
from agent.schema.status import Latencies
from tests.control.reports import serving


class Sidecar:
    def __init__(self, store):
        self.store = store
        self.abridger = Abridger()
        self.receipt = None
        self.now = 6000

    def make(self, rate=1000, requests=1000, **fields):
        self.now += 5
        (histogram := Histogram()).observe(*[1.0] * requests)
        status = serving(rate, latency=Latencies(e2e=histogram.summary()))
        whole = Report(
            REPORT_VERSION, "a", "epoch", self.now, self.now, status, {"e2e": histogram}, **fields
        )
        return self.abridger.abridge(whole, self.receipt)

    def send(self, **fields):
        made = self.make(**fields)
        (self.receipt,) = self.store.do(ingest.add, [ingest.Batch([made], self.now)], self.now)
        return made

    def stored_rates(self):
        (worker,) = self.store.do(workers.load_full, self.store.survey(self.now).views)
        return [run.output_tokens_per_second for run in worker.status.calibration.runs]

    def stored_requests(self):
        self.store.do(self.store.surveyor.merge_latencies, self.store.survey(self.now))
        return self.store.surveyor.latencies["chat"]["e2e"].count


@pytest.fixture
def sidecar(store):
    sidecar = Sidecar(store)
    assert sidecar.send().status.calibration.runs
    sidecar.send()
    return sidecar


def test_what_has_not_changed_is_left_out_and_stays_stored(sidecar):
    sent = sidecar.send()
    assert sent.status.calibration.runs == []
    assert sent.histograms == {}
    assert sidecar.stored_rates() == [50, 1000]
    assert sidecar.stored_requests() == 1000


def test_a_new_calibration_is_sent_until_the_server_has_it(sidecar):
    assert sidecar.make(rate=700).status.calibration.runs  # this report is lost
    assert sidecar.send(rate=700).status.calibration.runs
    assert not sidecar.send(rate=700).status.calibration.runs
    assert sidecar.stored_rates() == [50, 700]


def test_a_wiped_database_is_sent_everything_again(sidecar, store):
    for table in metadata.tables.values():
        store.do(lambda connection, table=table: connection.execute(delete(table)))
    sidecar.send()
    assert sidecar.stored_rates() == []
    assert store.model(sidecar.now).capacity.output_tokens_per_second == 1000
    sidecar.send()
    assert sidecar.stored_rates() == [50, 1000]
    sidecar.now += 60
    sidecar.send()
    assert sidecar.stored_requests() == 1000


def test_histograms_are_sent_when_they_have_grown_and_in_a_goodbye(sidecar):
    assert not sidecar.send(requests=1005).histograms
    sidecar.send(requests=1020)
    assert sidecar.stored_requests() == 1020
    assert sidecar.make(requests=1021, goodbye=True).histograms


def test_an_earlier_server_is_sent_whole_reports(sidecar):
    sidecar.receipt = msgspec.json.decode(b'{"accepted":1,"requests":[]}', type=Receipt)
    made = sidecar.make()
    assert made.status.calibration.runs
    assert made.histograms
