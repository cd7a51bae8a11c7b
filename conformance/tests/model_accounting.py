"""`accounting.pml` against the real witness, client, validators and auditor.

We play the server, client 1 and the network.
"""

from contextlib import suppress

from model_replay import CLIENTS, Replay, mask
from world import shifted

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Certificate, Proposal, round_head
from flforensics.records.base import SECOND_US, RefusedError
from flforensics.records.ledger import Disposition, Status, Summary
from flforensics.records.rounds import CloseRequest, Commitment, Manifest, Opening, Witnessed
from flforensics.roles import exchange
from flforensics.wire.hashing import ZERO, labelled
from flforensics.wire.model import layout_digest, model_digest

# One tick passes the skew and the shortest window, and two pass the deadline.
TICK_S, SHORTEST_S, LONGEST_S = 40, 30, 60
# The model has no ledger, no end record and no export times. None of these is `proven`.
CUSTODY = {"record_deleted", "record_missing", "end_missing"}


class AccountingReplay(Replay):
    def __init__(self):
        super().__init__(
            shortest_window_us=SHORTEST_S * SECOND_US, longest_window_us=LONGEST_S * SECOND_US
        )
        self.base = model_digest(self.world.model)
        self.admissions, self.summaries, self.anchors = {}, {}, {}
        self.links = {0: ZERO}  # by round: the anchor that the next one should follow
        self.trainings = 0
        self.tasks = {}  # by round: the request that the honest client accepted

    def opening(self, number, rival=0):
        layout, never_us = layout_digest(self.world.model), 2**62
        nonce = bytes([rival]) * 16
        opening = Opening(self.experiment, number, self.base, layout, CLIENTS, never_us, nonce)
        return self.world.sign("server", opening)

    def open(self, number, rival):
        opened = self.world.ask("witness", api.OPEN, api.Open(self.opening(number, rival)))
        self.admissions[number] = opened.admission
        return self.novelty(opened.admission)

    def tick(self):
        self.world.wait(TICK_S)
        return "passed"

    def train(self, number):
        client = self.world[CLIENTS[0]]
        self.trainings += 1
        update = shifted(self.world.model, self.trainings)
        task = self.world.run(client.accept(self.admissions[number], self.world.model))
        self.tasks[number] = task
        kept = client.commit(task, update, 10, None, [b"update"])
        return "commitment" if kept is None else "same_commitment"

    def submit(self, number, messages):
        decisions = []

        def network(calls):
            nonlocal messages
            [call] = calls.calls
            fate = ("request_lost", "answer_lost", "delivered")[min(messages, 2)]
            messages = max(0, messages - 2)
            answer, heard = self.carry(call, fate)
            if isinstance(answer, RefusedError):
                decisions.append(answer.reason)
            elif answer is not None:
                decisions.append(self.novelty(Witnessed.decode(answer).receipt, CLIENTS[0]))
            return [heard]

        submission = None
        with suppress(RefusedError, UnreachableError):
            submission = exchange.run(
                self.world[CLIENTS[0]].submission(self.tasks[number]), network
            )
        return f"{' '.join(decisions)} holds {int(submission is not None)}"

    def commit(self, number, update, flaw):
        digest = labelled("update", number, update)
        commitment = Commitment(
            self.experiment,
            number,
            client=CLIENTS[1],
            opening=self.opening(number, rival=flaw == "other_opening").id,
            base_model=self.base,
            update=digest,
            nonce=digest[:16],
            samples=ZERO,
            loss=None,
            sequence=1 if flaw == "old_sequence" else number,
            time_us=self.world.now_us - (flaw == "stale") * TICK_S * SECOND_US,
        )
        request = api.Commit(self.world.sign(CLIENTS[1], commitment))
        return self.novelty(self.world.ask("witness", api.COMMIT, request).receipt, CLIENTS[1])

    def closed(self, number):
        request = self.world.sign("server", CloseRequest(self.experiment, number))
        return self.call("witness", api.CLOSE, api.Close(request))

    def close(self, number):
        closed = self.closed(number)
        if isinstance(closed, RefusedError):
            return f"{closed.reason} 0"
        listed = {pair.receipt.record.client for pair in closed.witnessed}
        return f"{self.novelty(closed.manifest)} {mask(listed, CLIENTS)}"

    def expire(self):
        witness = self.world["witness"]
        self.world.run(witness.close_overdue())
        manifests = [witness.archive.kept(Manifest, self.experiment, number) for number in (1, 2)]
        for manifest in filter(None, manifests):
            self.novelty(manifest)
        return "closed " + " ".join(str(int(manifest is not None)) for manifest in manifests)

    def summary(self, number, says):
        closed = self.closed(number)
        pairs = {pair.receipt.record.client: pair for pair in closed.witnessed}
        dispositions = []
        for client, status in zip(CLIENTS, says, strict=True):
            if status != "absent":
                pair = pairs.get(client)
                receipt = pair.receipt.id if pair else labelled("invented", client)
                samples = pair.commitment.record.samples if pair else ZERO
                dispositions.append(Disposition(receipt, client, samples, Status(status)))
        summary = Summary(
            self.experiment,
            number,
            admission=self.admissions[number],
            manifest=closed.manifest,
            dispositions=tuple(dispositions),
            unlisted=(),
            order=tuple(at for at, d in enumerate(dispositions) if d.status is Status.USED),
            refused=0,
            strategy=self.world.server.charter.plan.strategy,
            override=False,
            aborted=False,
            model=self.base,
            registry_length=self.position,
            ledger_length=1,
            ledger_tip=self.world.random(32),
            time_us=self.world.now_us,
        )
        return self.world.sign("server", summary)

    def propose(self, number, first, second, linked):
        content = (number, first, second)
        if content not in self.summaries:
            self.summaries[content] = self.summary(number, (first, second))
        summary = self.summaries[content]
        if (content, linked) not in self.anchors:
            previous = self.links.get(number - 1, ZERO) if linked else self.world.random(32)
            head = round_head(summary.record)
            self.anchors[content, linked] = self.sign_anchor(number, summary.id, head, previous)
        anchor, token = self.anchors[content, linked]
        self.links.setdefault(number, anchor.id)
        answer = self.world.ask("witness", api.ENDORSE, api.Endorse(summary, anchor, token))
        self.links[number] = anchor.id
        self.finalize(Proposal(anchor, token, answer.endorsement))
        return self.novelty(answer.endorsement)

    def finalize(self, proposal):
        validators = self.world.terms.validators[:3]
        request = api.Canvass(self.experiment, (), proposal)
        votes = tuple(self.world.ask(name, api.CANVASS, request).vote for name in validators)
        request = api.Canvass(self.experiment, (Certificate(proposal, votes),), None)
        for name in validators:
            self.world.ask(name, api.CANVASS, request)

    def audit(self, number):
        return {
            ":".join(filter(None, (finding.code, finding.party, finding.client)))
            for finding in self.world.audit().findings
            if finding.round in (number, None) and finding.code not in CUSTODY
        }
