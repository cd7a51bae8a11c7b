"""Naming a time token before it exists: a record's id does not cover its signature (ENC-7)."""

from dataclasses import dataclass

from flforensics.records import api
from flforensics.records.base import SECOND_US
from flforensics.records.checks import RoundView
from flforensics.records.rounds import TimeToken
from flforensics.roles.exchange import Answer, Call
from flforensics.wire import cose
from flforensics.wire.cose import Signed
from flforensics_sim.node import Node
from flforensics_sim.stage import START_US


@dataclass(frozen=True)
class _PlaceholderSigner:
    """Gives a record the key id of `public_key`, and an invalid signature."""

    public_key: bytes

    def sign(self, message: bytes) -> bytes:
        return bytes(64)


def predict_token(
    node: Node, view: RoundView, subjects: tuple[bytes, ...], delay_s: float
) -> Signed[TimeToken]:
    """Return a token that has the id of the one that `node` requests after `delay_s` seconds.

    The authentic token then replaces it in the node's store.
    """
    stage, experiment = node.stage, view.charter.experiment
    authority_name = stage.terms.time
    time_us = START_US + round((stage.env.now + delay_s) * SECOND_US)
    signer = _PlaceholderSigner(view.directory.parties[authority_name][-1].public_key)
    predicted = cose.sign(TimeToken(experiment, view.round, subjects, time_us), signer)
    request = api.Stamp(experiment, view.round, view.position, subjects)

    def store_token(response: Answer) -> None:
        if isinstance(response, bytes):
            token = api.Stamped.decode(response).token
            if token.id == predicted.id:
                rows = node.disk.rows
                rows.update(
                    {key: row.replace(predicted.raw, token.raw) for key, row in rows.items()}
                )
                stage.log(f"{node.name} obtains the time token that it named {delay_s:.1f} s ago")

    call = Call(authority_name, api.STAMP.name, request.encode())
    stage.network.later(delay_s, lambda: stage.listeners[authority_name](call, store_token))
    return predicted
