"""The server's two loops, training and settlement, around the reference's `Server`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from flforensics.aggregation import fedavg
from flforensics.aggregation.detector import Assessment
from flforensics.aggregation.mad import MadDetector
from flforensics.aggregation.updates import Update, dtypes
from flforensics.errors import ForensicsError, UnreachableError
from flforensics.records.base import SECOND_US, Reason, RefusedError
from flforensics.records.checks import RoundView
from flforensics.records.ledger import End, Event, Summary, Tip
from flforensics.records.registry import Plan
from flforensics.records.rounds import Opened
from flforensics.roles.anchoring import Anchoring
from flforensics.roles.intake import Intake, Reply
from flforensics.roles.server import Server
from flforensics.roles.settlement import Settlement
from flforensics.wire.cose import Signed
from flforensics.wire.model import Model, model_digest
from flforensics_sim.client_app import PARAMETERS, Upload, handle_request, submission_of
from flforensics_sim.forgery import Page
from flforensics_sim.network import Process
from flforensics_sim.node import Node
from flforensics_sim.truth import Conclusion

ROUND_TIMEOUT_S, RESEND_S = 60, 15
DETECTOR = MadDetector()


class OpenDetector:
    """Lets the server's adversaries edit the flags."""

    def __init__(self, node: Node, number: int) -> None:
        self._adversaries, self._number = node.adversaries, number
        self.name: str = node.party.charter.plan.detector

    def assess(
        self, parameters: Model, updates: Sequence[Update], streaks: Mapping[str, int]
    ) -> list[Assessment]:
        assessments = DETECTOR.assess(parameters, updates, streaks)
        for adversary in self._adversaries:
            assessments = adversary.assess(self._number, assessments)
        return assessments


class OpenSettlement(Settlement):
    """Lets the server's adversaries edit each page before it is signed."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.party)
        self.node = node

    def enter(
        self, view: RoundView, events: Iterable[Event], seal_at: Callable[[Tip], Summary | End]
    ) -> None:
        page, truth = Page(list(events), seal_at(Tip(0, b""))), self.node.stage.truth
        afterwards = [adversary.draft(page) for adversary in self.node.adversaries]
        super().enter(
            view,
            page.events,
            lambda tip: page.record.replace(ledger_length=tip.length, ledger_tip=tip.hash),
        )
        page.seal = self.seals[view.round,].seal
        truth.seals[view.round].append(page.seal.raw)
        if isinstance(page.record, End):
            truth.ended = True
            truth.bases[view.round].append(page.seal.raw)
        with self.node.disk.steady():
            for action in filter(None, afterwards):
                action()


class ServerApp:
    def __init__(
        self, node: Node, clients: Mapping[str, Node], participation: float, screening: bool
    ) -> None:
        self.node, self.stage, self.truth = node, node.stage, node.stage.truth
        self._clients, self._participation = clients, participation
        initial = {"weights": np.zeros(PARAMETERS, np.float32)}
        self._checkpoints: dict[int, Model] = {0: initial}  # the app's own files survive a crash
        self.plan = Plan(
            fedavg.NAME, (), self.stage.rounds, model_digest(initial), DETECTOR.name, screening
        )
        self.aggregate: Callable[[Model, Sequence[Update]], Model] = fedavg.fedavg
        self._nonce = node.rng.randbytes(16)
        self._inbox: Callable[[str, int, Upload], None] = self._notice
        self._work = self.stage.env.event()
        self.invited_by_round: dict[int, list[str]] = {}  # overrides the random sample
        self.abort_in: int | None = None
        self.sealed = self.stage.env.event()
        node.daemons.append(self._train)

    @property
    def server(self) -> Server:
        server: Server = self.node.party
        return server

    def _train(self) -> Process[None]:
        server, self._inbox = self.server, self._notice
        yield from self.node.insist(lambda: server.request_charter(self._nonce, self.plan))
        self.node.spawn(self._settle())
        cause, round_count = None, min(self.plan.rounds, server.charter.plan.rounds)
        try:
            while not server.progress.ending and server.progress.concluded < round_count:
                yield from self._round(server.progress.concluded + 1)
                self._wake()
        except RefusedError as refusal:
            cause = str(refusal)
            self.stage.log(f"the server aborts the run: {cause}")
        if all(adversary.will_end() for adversary in self.node.adversaries):
            server.end(cause)
        self._wake()

    def _wake(self) -> None:
        if not self._work.triggered:
            self._work.succeed()

    def _round(self, number: int) -> Process[None]:
        server, names = self.server, list(self._clients)
        base = self._checkpoints[number - 1]
        for adversary in self.node.adversaries:
            base = adversary.base_model(number, base)
        invited = self.node.rng.sample(names, max(1, round(self._participation * len(names))))
        invited = self.invited_by_round.get(number, invited)
        deadline_us = self.node.clock_us() + ROUND_TIMEOUT_S * SECOND_US
        opened = yield from self.node.insist(
            lambda: server.open_round(number, base, invited, deadline_us)
        )
        self.truth.opened = number
        self.truth.invited[number] = opened.opening.record.invited
        self.truth.bases[number].append(opened.opening.raw)
        self.stage.log(f"round {number} opens for {len(opened.opening.record.invited)} clients")
        self.stage.announce("opened", number)
        uploads = yield from self._collect(opened, base)
        if self.abort_in == number:
            raise RefusedError(Reason.ROUND_ABORTED, "the training code raised an error")
        self._conclude(opened, base, uploads)

    def _collect(self, opened: Opened, base: Model) -> Process[list[tuple[str, Upload]]]:
        number, waiting = opened.opening.record.round, set(opened.opening.record.invited)
        uploads, complete = [], self.stage.env.event()

        def inbox(client: str, answered: int, upload: Upload) -> None:
            if answered != number or client not in waiting:
                return self._notice(client, answered, upload)
            uploads.append((client, upload))
            waiting.remove(client)
            if not waiting:
                complete.succeed()
            return None

        self._inbox = inbox
        for _ in range(ROUND_TIMEOUT_S // RESEND_S):
            for client in sorted(waiting):
                self._request(self._clients[client], opened, base)
            if waiting:
                yield complete | self.stage.sleep(RESEND_S)
        self._inbox = self._notice
        return uploads

    def _request(self, client: Node, opened: Opened, model: Model) -> None:
        number, network = opened.opening.record.round, self.stage.network
        for adversary in self.node.adversaries:
            model = adversary.model_for(number, client.name, model)

        def arrive(upload: Upload) -> Process[None]:
            self._inbox(client.name, number, upload)
            yield from ()

        def send(upload: Upload) -> None:
            network.send(client.name, self.node.name, lambda: self.node.spawn(arrive(upload)))

        request = partial(handle_request, client, opened.admission.raw, model, send)
        network.send(self.node.name, client.name, lambda: client.spawn(request()))

    def _notice(self, client: str, number: int, upload: Upload) -> None:
        if upload.submission and (submission := submission_of(upload)):
            self.server.notice(submission.witnessed)
            self.truth.saw(self.node.name, upload.submission)

    def _conclude(self, opened: Opened, base: Model, uploads: list[tuple[str, Upload]]) -> None:
        number = opened.opening.record.round
        intake = Intake(self.server, opened, base, dtypes(base))
        done = Conclusion(set(), set(), set(), {client for client, _ in uploads})
        for client, upload in uploads:
            fault = None if upload.update else RefusedError(Reason.ERROR_REPLY, "it gave up")
            reply: Reply | None = Reply(client, submission_of(upload), upload.update, fault)
            for adversary in self.node.adversaries:
                reply = adversary.receive(number, reply) if reply else None
            if reply is None:
                continue
            refusal = intake.offer(reply)
            issued = self.truth.witnessed.get((number, client))
            if reply.submission and reply.submission.witnessed == issued:
                done.received.add(client)
            if refusal is None:
                done.accepted.add(client)
            else:
                self.stage.log(f"the server does not use {client}'s reply: {refusal}")
        has_detector = self.server.charter.plan.detector is not None
        used = intake.select(OpenDetector(self.node, number) if has_detector else None)
        model: Model | None = self.aggregate(base, used) if used else None
        for adversary in self.node.adversaries if used else ():
            model = adversary.aggregate(number, base, used) or model
        self._checkpoints[number] = model or base
        intake.conclude(model)
        judged = (entry.disposition for entry in self.server.outcomes[number,].disposed)
        done.flagged = {disposition.client for disposition in judged if disposition.flagged}
        self.truth.conclusions[number] = done
        for _, upload in uploads:
            self.truth.saw(self.node.name, upload.submission or b"")
        self.stage.log(f"round {number} aggregates {len(used)} updates")

    def _settle(self) -> Process[None]:
        settlement, pause_s = OpenSettlement(self.node), 0.5
        while True:
            self._work = self.stage.env.event()
            ending, before = self.server.progress.ending, settlement.anchoring.finalized
            done = False
            with suppress(ForensicsError):
                done = yield from self._advance(settlement)
            if done and ending:
                self.stage.log("the run is sealed")
                if not self.sealed.triggered:
                    self.sealed.succeed()
                return
            moved = done or settlement.anchoring.finalized > before
            pause_s = 0.5 if moved else min(2 * pause_s, 60)
            yield self._work if done else self._work | self.stage.sleep(pause_s)

    def _advance(self, settlement: OpenSettlement) -> Process[bool]:
        """`Settlement.advance`, with a pause for the adversaries before each anchor."""
        anchoring = settlement.anchoring
        yield from self.node.drive(settlement.seal_backlog())
        try:
            while (seal := settlement.unanchored()) is not None:
                yield from self._anchor(anchoring, seal)
        except ForensicsError:
            yield from self.node.drive(anchoring.publish())
            raise
        yield from self.node.drive(anchoring.publish())
        return settlement.is_current()

    def _anchor(self, anchoring: Anchoring, seal: Signed[Summary | End]) -> Process[None]:
        for adversary in self.node.adversaries:
            if not (yield from adversary.before_anchor(anchoring, seal)):
                raise UnreachableError("the server leaves this round unanchored")
        yield from self.node.drive(anchoring.finalize(seal))
        self.truth.certified_us.setdefault(anchoring.finalized, self.stage.now_us)
        self.stage.log(f"the anchor of {seal.record.tag} {anchoring.finalized} is final")
        self.stage.announce("final", anchoring.finalized)
