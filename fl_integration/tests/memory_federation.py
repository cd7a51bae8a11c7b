"""Runs the real mod, wrappers, services and auditor in memory, with no HTTP, disk or waiting."""

import io
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from world import World, scan

from flforensics.audit import audit
from flforensics.records.base import REGISTRY, Level
from flforensics_flower import mod, recorder


class MemoryFederation(World):
    """A federation for one run. It also stands in for `HttpTransport` and `Run`."""

    def __init__(self, client_count):
        super().__init__(client_count)
        self.lock = threading.RLock()

    def insist(self, create_exchange):
        return self.run(create_exchange())

    def settle_soon(self):
        """`audit_with_replay` settles all rounds."""

    def close(self):
        """There is no connection."""

    @contextmanager
    def start_run(self, _federation, plan, nonce):
        self.run(self.server.request_charter(nonce, plan))
        try:
            yield self
        except Exception as error:
            self.server.end(type(error).__name__)
            raise
        self.server.end(None)

    @contextmanager
    def install(self):
        """Route the mod and the wrappers to this federation."""
        federation = SimpleNamespace(authority=self.authority.public_key)
        replacements = [
            (recorder, "start_run", self.start_run),
            (recorder, "find_federation", lambda *_: federation),
            (mod, "find_client_federation", lambda *_: federation),
            (mod, "find_client", lambda _, config: self.clients[config["partition-id"]]),
            (mod, "open_client", lambda _, name, __: nullcontext(self[name])),
            (mod, "HttpTransport", lambda *_: self),
            (mod, "purge_deleted_rows", lambda _: None),
        ]
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield self

    def audit_with_replay(self):
        self.wait(self.terms.shortest_window_us / 1e6)
        assert self.settle()
        files = []
        for name in (*self.terms.validators, "server", "witness", REGISTRY):
            stream = io.BytesIO()
            level = Level.INVESTIGATOR if name == "server" else Level.AUDITOR
            self[name].export(self.experiment, stream, level=level)
            files.append(scan(stream.getvalue(), name))
        return audit(files, self.authority.public_key, replay=True)

    def list_blaming_findings(self):
        """Return the findings other than a detector's flags and rounds that were not replayed."""
        findings = self.audit_with_replay().findings
        return [f for f in findings if f.strength not in ("statistical", "missing")]
