"""Anchors stamped by `openssl ts`, behind a loopback HTTP server."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from deployment import audited, configure, federate, plan, train
from world import initial_model

from flforensics.records import rfc3161
from flforensics.records.anchors import Anchor
from flforensics.records.base import RefusedError
from flforensics.records.checks import RoundView
from flforensics.roles.archive import Archive
from flforensics.services.process import serving
from flforensics.services.run import seal_abandoned, start_run
from flforensics.stores.export import export_run, local_directory

SUBJECTS = (bytes(32), bytes(range(32)))


@pytest.fixture
def web(tsa):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["content-type"]) == ("/tsr", rfc3161.MEDIA_TYPE)
            answer = server.stamp(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.stamp = tsa.stamp
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_run_is_anchored_only_with_good_tokens(
    tsa, other_tsa, web, tmp_path, caplog, monkeypatch
):
    federation = federate(tmp_path / "f", rfc3161_root=tsa.root)
    url = f"http://127.0.0.1:{web.server_port}/tsr"
    federation = configure(federation, services=federation.config.services | {"rfc3161": url})
    patient, stale = federation.config, tsa.stamp(rfc3161.request(SUBJECTS))
    with serving(federation.folder):
        with monkeypatch.context() as hasty:
            hasty.setattr("flforensics.services.run.GRACE_S", 0.5)
            hasty.setattr(federation, "config", replace(patient, patience_s=0))
            web.stamp = other_tsa.stamp
            with start_run(federation, plan(1)) as run:
                train(federation, run, 1, initial_model())
            for web.stamp in (lambda _: stale, lambda _: b""):
                assert list(seal_abandoned(federation).values()) == [False]
        assert caplog.text.count("RFC 3161 token does not hold") == 3
        web.stamp = tsa.stamp
        assert list(seal_abandoned(federation).values()) == [True]
    export_run(federation, tmp_path / "out")
    assert audited(federation, tmp_path / "out").verdict == "verified"

    directory = local_directory(federation)
    [charter] = directory.charters.values()
    with federation.party("witness", "reader") as means:
        anchor = Archive(means.store).kept(Anchor, charter.experiment, 1).record
    view = RoundView(directory, charter, 1, directory.length)
    assert view.outside_time_us(anchor)
    for token in (None, stale, other_tsa.stamp(rfc3161.request(anchor.subjects))):
        with pytest.raises(RefusedError, match="RFC 3161 token"):
            view.outside_time_us(anchor.replace(rfc3161=token))
