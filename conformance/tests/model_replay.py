"""Puts a model's trace to the reference, step by step, and compares the decisions."""

from world import World

from flforensics.errors import UnreachableError
from flforensics.records import api
from flforensics.records.anchors import Anchor, Vote, token_subjects
from flforensics.records.base import RefusedError
from flforensics.roles.exchange import Call

CLIENTS = ("client-0", "client-1")
BYZANTINE = "validator-3"


class DisagreementError(Exception):
    def __init__(self, trace, index, decision):
        steps = "\n".join(trace[: index + 1])
        super().__init__(f"after these steps, the reference decided '{decision}':\n{steps}")


class Replay:
    """A subclass has a method for each kind of step. It is not told the model's decision."""

    def __init__(self, **terms):
        self.world = World(clients=len(CLIENTS), **terms).start(rounds=2)
        self.experiment = self.world.experiment
        self.position = self.world.server.directory.length
        self._signed = {}
        # A party that a trace never calls must still know its key, to export its file.
        for name in ("witness", *self.world.terms.validators):
            self.world.run(self.world[name].sync())

    def follow(self, trace):
        """Returns the number of steps taken, which is all of them unless it raises."""
        for index, line in enumerate(trace):
            step, expected = (half.split() for half in line.split("->"))
            # So that a record which is signed again has other bytes.
            self.world.now_us += 1
            try:
                decision = getattr(self, step[0])(*(int(w) if w.isdigit() else w for w in step[1:]))
            except RefusedError as refusal:
                decision = refusal.reason
            agrees = (
                decision == set(expected)
                if isinstance(decision, set)
                else decision.split() == expected
            )
            if not agrees:
                raise DisagreementError(trace, index, decision)
        return len(trace)

    def crash(self, name):
        self.world.restart(name)
        return "restarted"

    def novelty(self, signed, *slot):
        """`vote` for a slot's first vote, `same_vote` for those very bytes again, and so on."""
        record = signed.record
        slot = (record.tag, record.round, *slot)
        if slot not in self._signed:
            self._signed[slot] = signed
            return record.tag
        return f"{'same' if self._signed[slot] == signed else 'another'}_{record.tag}"

    def call(self, party, endpoint, request):
        """The decoded answer, or the refusal."""
        answer = self.world.answer(Call(party, endpoint.name, request.encode()))
        return answer if isinstance(answer, RefusedError) else endpoint.answer.decode(answer)

    def carry(self, call, fate):
        """What the callee answered, if it was asked, and what the caller hears."""
        lost = UnreachableError("the message was lost")
        answer = None if fate == "request_lost" else self.world.answer(call)
        return answer, answer if fate == "delivered" else lost

    def sign_anchor(self, number, seal, head, previous):
        """An anchor as a Byzantine server would make it, and its token."""
        stamp = api.Stamp(self.experiment, number, self.position, token_subjects(seal, head))
        token = self.world.ask("time", api.STAMP, stamp).token
        anchor = Anchor(self.experiment, number, seal, head, token.id, previous)
        return self.world.sign("server", anchor), token

    def byzantine_vote(self, number, anchor_id):
        vote = Vote(self.experiment, number, anchor_id, self.world.now_us)
        return self.world.sign(BYZANTINE, vote)


def mask(members, names):
    """A set of parties, as the models write it."""
    return sum(1 << index for index, name in enumerate(names) if name in members)
