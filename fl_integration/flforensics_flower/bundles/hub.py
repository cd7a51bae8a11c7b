"""Handing a bundle and its approvals to a SuperLink.

A SuperLink drops any signatures that come with an uploaded bundle. It forwards only those that it
fetched from the hub at `FLWR_SUPERGRID_API_URL`, so this answers that one request. No client
trusts it.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from flforensics_flower.bundles.approval import Approval
from flforensics_flower.bundles.bundle import Bundle

_FETCH, _DOWNLOAD, _MAX_REQUEST_BYTES = "/hub/fetch-fab", "/bundle.fab", 4096


class Hub(ThreadingHTTPServer):
    """Loopback only: it runs beside the SuperLink."""

    def __init__(self, bundle: Bundle, approvals: Sequence[Approval], port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.bundle, self.approvals = bundle, approvals
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    server: Hub
    timeout = 10

    def do_GET(self) -> None:
        if self.path == _DOWNLOAD:
            self._send(HTTPStatus.OK, self.server.bundle.content)
        else:
            self._not_found()

    def do_POST(self) -> None:
        hub, bundle = self.server, self.server.bundle
        offered = [(bundle.app_id, bundle.version), (bundle.app_id, None)]
        if self._wanted() in offered and self.path == _FETCH:
            approvals = [asdict(approval) for approval in hub.approvals]
            answer = {"fab_url": hub.url + _DOWNLOAD, "verifications": approvals}
            self._send(HTTPStatus.OK, json.dumps(answer).encode())
        else:
            self._not_found()

    def _wanted(self) -> tuple[object, object] | None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            request = json.loads(self.rfile.read(max(0, min(length, _MAX_REQUEST_BYTES))))
            return request["app_id"], request.get("app_version")
        except (KeyError, RecursionError, TypeError, ValueError):
            return None

    def _not_found(self) -> None:
        detail = {"detail": f"only {self.server.bundle.spec} is served here"}
        self._send(HTTPStatus.NOT_FOUND, json.dumps(detail).encode())

    def _send(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
