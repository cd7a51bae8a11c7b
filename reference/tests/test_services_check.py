"""`flf check`: a client against a server that wrongs it in another way each round."""

import json

import pytest
from deployment import audited, configure, federate, flf, plan, train
from world import initial_model

from flforensics.records.base import Reason
from flforensics.records.ledger import Status, Summary
from flforensics.services.process import serving
from flforensics.services.run import start_run
from flforensics.stores.export import export_run

VICTIM = "client-0"
LIES = {
    2: (None, "no disposition"),
    3: ({"samples": bytes(32)}, "another sample count"),
    4: ({"status": Status.NOT_RECEIVED}, "never arrived"),
    5: ({"status": Status.REJECTED, "reason": Reason.NON_FINITE}, "as non_finite"),
    6: ({"status": Status.REJECTED, "reason": Reason.DIGEST_MISMATCH}, "as digest_mismatch"),
}


def falsify(record):
    if not isinstance(record, Summary) or record.round not in LIES:
        return record
    ours, other = sorted(record.dispositions, key=lambda each: each.client != VICTIM)
    changes = LIES[record.round][0]
    told = (other,) if changes is None else (other, ours.replace(**changes))
    return record.replace(dispositions=told, order=(0,))


@pytest.fixture(scope="module")
def wronged(tmp_path_factory):
    federation, model = federate(tmp_path_factory.mktemp("check")), initial_model()
    with serving(federation.folder):
        with start_run(federation, plan(6)) as run:
            sign_in = run.server.sign_in
            run.server.sign_in = lambda view, record: sign_in(view, falsify(record))
            for number in range(1, 7):
                model = train(federation, run, number, model)
        yield federation


def check(federation, client, *options, expect):
    told = flf("check", federation.folder, "--client", client, *options, expect=expect)
    return json.loads(told) if "--json" in options else told


def test_a_client_that_was_treated_well_has_no_complaint(wronged):
    assert check(wronged, "client-1", expect=0).count("used, under a final anchor") == 6


def test_each_lie_is_complained_of_once_and_the_audit_shows_it(wronged, tmp_path):
    honest, *rows = check(wronged, VICTIM, "--json", expect=1)
    assert (honest["status"], honest["complaint"]) == ("used", None)
    for row, (_, said) in zip(rows, LIES.values(), strict=True):
        assert said in row["complaint"]
    assert check(wronged, VICTIM, expect=1).count("COMPLAINED") == len(LIES)
    export_run(wronged, tmp_path)
    findings = audited(wronged, tmp_path).findings
    assert [f.round for f in findings if f"{VICTIM} complained" in f.message] == list(LIES)


def test_an_outage_is_not_a_complaint(wronged):
    services = wronged.config.services
    configure(wronged, services={n: url for n, url in services.items() if n != "validator-0"})
    try:
        assert check(wronged, "client-1", expect=3).count("not known final") == 6
    finally:
        configure(wronged, services=services)
