"""A service's metrics and log. Neither ever holds a request's body or a private value."""

import json
import logging
from datetime import UTC, datetime
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flforensics.roles.party import Party

log = logging.getLogger("flforensics")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    log.setLevel(level.upper())


class Monitor:
    def __init__(self, parties: dict[str, Party]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ["party", "endpoint"]
        requests = Counter(
            "flf_requests", "Requests, by outcome", [*labels, "outcome"], registry=registry
        )
        seconds = Histogram("flf_request_seconds", "Time to answer", labels, registry=registry)
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        events = Gauge("flf_registry_events", "Events read", ["party"], registry=registry)
        for name, party in parties.items():
            events.labels(name).set_function(party.directory.events.__len__)

    def record(
        self, party: str, endpoint: str, caller: str | None, outcome: str, seconds: float
    ) -> None:
        """`party` and `endpoint` must be ones that we serve: a peer may not invent labels."""
        self._requests(party, endpoint, outcome).inc()
        self._seconds(party, endpoint).observe(seconds)
        # Who read evidence is always worth a line. A flood must not fill the disk.
        notable = endpoint == "evidence" or outcome not in ("ok", "too_early", "rate_limited")
        level = logging.INFO if notable else logging.DEBUG
        if log.isEnabledFor(level):
            fields = {"party": party, "endpoint": endpoint, "caller": caller, "outcome": outcome}
            log.log(level, "request", extra={"fields": fields | {"ms": round(seconds * 1e3, 1)}})
