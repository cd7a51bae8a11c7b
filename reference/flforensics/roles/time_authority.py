"""The time authority: signs when it saw some digests (TIME-1, TIME-3)."""

from flforensics.records import api
from flforensics.records.base import Role
from flforensics.records.checks import RoundView
from flforensics.records.directory import Directory
from flforensics.records.rounds import TimeToken
from flforensics.roles.exchange import Exchange
from flforensics.roles.party import Means, Party
from flforensics.roles.storage import Table
from flforensics.wire.hashing import labelled

CLOCK_SUBJECT = labelled("clock")


def is_clock_query(request: api.Stamp) -> bool:
    """Return whether `request` only reads the time: `CLOCK_SUBJECT`, then a nonce (TIME-3)."""
    return len(request.subjects) == 2 and request.subjects[0] == CLOCK_SUBJECT


class TimeAuthority(Party):
    role = Role.TIME
    routes = {api.STAMP: "issue"}  # noqa: RUF012

    def __init__(self, means: Means, directory: Directory | None = None) -> None:
        super().__init__(means, directory)
        self._latest = Table(means.store, "latest", api.Stamped)

    def issue(self, request: api.Stamp) -> Exchange[api.Stamped]:
        charter = yield from self.find_charter(request.experiment)
        yield from self.learn(position=request.registry_position)
        view = RoundView(self.directory, charter, request.round, request.registry_position)
        if is_clock_query(request):
            return self._sign_token(view, request)
        with self.store.transaction():
            answer = self._sign_token(view, request)
            self.archive.keep(answer.token, answer.token.id)
            self._latest.put(answer)
        return answer

    def _sign_token(self, view: RoundView, request: api.Stamp) -> api.Stamped:
        latest = self._latest.get()
        time_us = max(self.means.clock_us(), latest.token.record.time_us if latest else 0)
        token = TimeToken(request.experiment, request.round, request.subjects, time_us)
        return api.Stamped(self.sign_in(view, token))
