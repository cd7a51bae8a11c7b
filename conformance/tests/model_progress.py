"""`progress.pml` against a whole real federation. We play validator 3 and the network.

The server's settlement is held at each call, so the model must foresee what it sends, and to whom.
"""

from model_replay import BYZANTINE, CLIENTS, Replay, mask
from world import shifted

from flforensics.aggregation import fedavg
from flforensics.aggregation.updates import Update
from flforensics.audit.findings import Strength
from flforensics.errors import ForensicsError, UnreachableError
from flforensics.records import api
from flforensics.records.base import REGISTRY, SECOND_US, RefusedError
from flforensics.records.ledger import Status
from flforensics.roles import exchange
from flforensics.roles.intake import Reply
from flforensics.roles.settlement import Settlement

TICK_S, DEADLINE_S = 10, 60
ALWAYS_UP = (REGISTRY, "time")


class ProgressReplay(Replay):
    def __init__(self):
        super().__init__(shortest_window_us=TICK_S * SECOND_US)
        self.settlement = Settlement(self.world.server)
        self.intake = self.attempt = self.calls = None
        self.answers = {}
        self.unreceived = set()

    def crash(self, who):
        if who == "others":
            self.world.restart(*(name for name in self.world.parties if name != "server"))
        else:
            self.world.restart("server")
            self.settlement = Settlement(self.world.server)
            self.intake = self.attempt = self.calls = None
        return "restarted"

    def tick(self):
        self.world.wait(TICK_S)
        return "passed"

    def open(self, fate):
        world = self.world
        number, deadline_us = world.server.progress.concluded + 1, world.now_us
        opening = world.server.open_round(
            number, world.model, CLIENTS, deadline_us + DEADLINE_S * SECOND_US
        )

        def network(calls):
            [call] = calls.calls
            return [self.carry(call, "delivered" if call.party in ALWAYS_UP else fate)[1]]

        try:
            world.opened = exchange.run(opening, network)
        except UnreachableError:
            return "unreachable"
        self.intake, self.base = world.intake(), world.model
        return "admission"

    def reply(self, index, fate):
        name, world = CLIENTS[index], self.world
        task = world.run(world[name].accept(world.opened.admission, self.base))
        update = Update(name, shifted(self.base, 1 + index), 10, None)
        # The model repeats only the submission. `accounting.pml` covers a repeated training.
        if world[name].committed.get(*task.at) is None:
            world[name].commit(task, update.model, update.samples, update.loss, [b"update"])
        submission = world.run(world[name].submission(task))
        if self.intake is not None and fate == "delivered":
            self.intake.offer(Reply(name, submission, update))
        return "receipt"

    def conclude(self):
        world, updates = self.world, self.intake.select(None)
        model = fedavg.fedavg(world.model, updates) if updates else None
        self.intake.conclude(model)
        world.model, self.intake = model or world.model, None
        if world.server.progress.concluded == world.server.charter.plan.rounds:
            world.server.end()
        return f"uses {mask({update.client for update in updates}, CLIENTS)}"

    def advance(self):
        if self.calls is not None:
            return "still calling"
        self.attempt = self.settlement.advance()
        return f"started {self.resume(None)}"

    def resume(self, answers):
        """Run the attempt up to its next call. If it ends instead, say how."""
        self.calls, self.answers = None, {}
        try:
            calls = self.attempt.send(answers)
            while calls.calls[0].party in ALWAYS_UP:
                calls = self.attempt.send([self.world.answer(call) for call in calls.calls])
        except StopIteration as stop:
            return "settled" if stop.value and self.world.server.progress.ending else "paused"
        except ForensicsError:
            return "failed"
        self.calls = calls
        return ""

    def pending(self, party, endpoint):
        for call in self.calls.calls if self.calls else ():
            if (call.party, call.endpoint) == (party, endpoint.name) and party not in self.answers:
                return call, endpoint.request.decode(call.body)
        return None, None

    def answer(self, party, heard):
        self.answers[party] = heard
        if len(self.answers) < len(self.calls.calls):
            return ""
        return self.resume([self.answers[call.party] for call in self.calls.calls])

    def ask_witness(self, call, fate, granted):
        answer, heard = self.carry(call, fate)
        decision = answer.reason if isinstance(answer, RefusedError) else granted
        return "silence" if answer is None else decision, self.answer("witness", heard)

    def close(self, fate):
        call, request = self.pending("witness", api.CLOSE)
        if call is None:
            return "no such call"
        number = request.request.record.round
        decision, outcome = self.ask_witness(call, fate, "manifest")
        if (sealed := self.settlement.seals.get(number)) is not None:
            dispositions = sealed.seal.record.dispositions
            unreceived = {d.client for d in dispositions if d.status is Status.NOT_RECEIVED}
            self.unreceived |= {("update_disputed", number, client) for client in unreceived}
            listed = mask({disposition.client for disposition in dispositions}, CLIENTS)
            decision += f" lists {listed} unreceived {mask(unreceived, CLIENTS)}"
        return f"round {number} {decision} {outcome}"

    def endorse(self, fate):
        call, request = self.pending("witness", api.ENDORSE)
        if call is None:
            return "no such call"
        decision, outcome = self.ask_witness(call, fate, "endorsement")
        return f"round {request.anchor.record.round} {decision} {outcome}"

    def purpose(self, request):
        hasty = self.calls.enough < len(self.calls.calls)
        if request.proposal is None:
            return "publishing hastily" if hasty else "publishing"
        return "hasty" if hasty else "patient"

    def canvass(self, index, fate):
        name = self.world.terms.validators[index]
        call, request = self.pending(name, api.CANVASS)
        if call is None:
            return "no such call"
        sent = f"{self.purpose(request)} certificates {len(request.certificates)}"
        answer, heard = self.carry(call, fate)
        if isinstance(answer, RefusedError):
            raise answer
        decision = "silence 0"
        if answer is not None:
            ballot = api.Ballot.decode(answer)
            decision = f"{'vote' if ballot.vote else 'no_vote'} {ballot.finalized}"
        return f"{sent} {decision} {self.answer(name, heard)}"

    def byzantine(self, says, claimed):
        call, request = self.pending(BYZANTINE, api.CANVASS)
        if call is None:
            return "no such call"
        vote = None
        if request.proposal is not None and says in ("vote", "stray_vote"):
            anchor = request.proposal.anchor
            anchor_id = anchor.id if says == "vote" else self.world.random(32)
            vote = self.byzantine_vote(anchor.record.round, anchor_id)
        silent = says == "silence"
        heard = UnreachableError("no answer") if silent else api.Ballot(claimed, vote).encode()
        return f"{self.purpose(request)} {self.answer(BYZANTINE, heard)}"

    def audit(self):
        """Beyond the Byzantine validator, the only findings are the updates that never came."""
        findings = [f for f in self.world.audit().findings if f.party != BYZANTINE]
        proven = any(finding.strength is Strength.PROVEN for finding in findings)
        surprises = {(f.code, f.round, f.client) for f in findings} ^ self.unreceived
        return f"proven {int(proven)} {surprises or ''}"
