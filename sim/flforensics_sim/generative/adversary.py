"""A party of any role that mutates what it signs, sends and exports."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple, TypeVar

from flforensics.aggregation.detector import Assessment
from flforensics.aggregation.updates import Update
from flforensics.errors import DecodeError
from flforensics.records import api
from flforensics.records.base import Level, RoundRecord
from flforensics.records.checks import RoundView
from flforensics.records.evidence import Item, Kept
from flforensics.records.ledger import Event
from flforensics.records.rounds import TimeToken
from flforensics.roles.exchange import Call, Calls, Exchange
from flforensics.roles.party import Party
from flforensics.wire import cose
from flforensics.wire.cose import RECORD_TYPES, Record, Signed
from flforensics.wire.model import Model
from flforensics.wire.schema import Struct, fields
from flforensics_sim.actors import Adversary
from flforensics_sim.forgery import Page
from flforensics_sim.generative.models import substitute_model
from flforensics_sim.generative.mutator import Mutator
from flforensics_sim.generative.values import ValuePool
from flforensics_sim.network import Process
from flforensics_sim.token_prediction import predict_token

S = TypeVar("S", bound=Struct)
ENDPOINTS = {each.name: each for each in vars(api).values() if isinstance(each, api.Endpoint)}
ROUND_DURATION_S = 4  # the most that a client trains for


class Site(NamedTuple):
    """A point at which a party can deviate, such as `("record", "summary")`."""

    kind: str
    name: str


class Mutation(NamedTuple):
    """One deviation that took place. `field` is `tag.name`, or empty if no one field changed."""

    role: str
    site: Site
    field: str


class LedgerEvents(Struct):
    events: tuple[Event, ...]


class GenerativeAdversary(Adversary, abstract=True):
    """It deviates at `targets`: each is a site and the index of one of its occurrences."""

    pool: ValuePool
    mutations: list[Mutation]
    services: Mapping[str, type[Party]]  # by party name
    targets: frozenset[tuple[Site, int]] = frozenset()

    def __post_init__(self) -> None:
        self.site_counts = Counter[Site]()
        self._mutator: Mutator | None = None

    @property
    def mutator(self) -> Mutator:
        if self._mutator is None:
            keys = self.node.keys
            self._mutator = Mutator(self.rng, self.pool, self._sign_record, keys.__contains__)
        return self._mutator

    def _sign_record(self, record: Record) -> Signed[Any]:
        return cose.sign(record, self.rng.choice(list(self.node.keys.values())))

    def is_target(self, site: Site) -> bool:
        """Count one occurrence of `site`, and return whether to deviate at it."""
        self.site_counts[site] += 1
        return (site, self.site_counts[site] - 1) in self.targets

    def record_mutation(self, site: Site, field: str = "", detail: str = "") -> None:
        """Add a deviation to the statistics and the timeline."""
        self.mutations.append(Mutation(self.node.role.role.value, site, field))
        self.stage.log(f"[{self.party}] {site.kind} {site.name} {field} {detail}".rstrip())

    def intercept(self, kind: str, struct: S) -> S:
        """Return what to use in place of `struct`."""
        site = Site(kind, struct.tag)
        if vars(struct) and self.is_target(site):
            return self._mutate_struct(site, struct)
        return self.mutator.substitute(struct)

    def _mutate_struct(self, site: Site, struct: S) -> S:
        is_consistent = self.rng.random() < 0.5
        if (result := self.mutator.mutate(struct, is_consistent)) is None:
            return struct
        mutated, field = result
        self.record_mutation(site, field, "consistently" * is_consistent)
        return mutated

    def patch_party(self, party: Any) -> None:
        sign, sign_in = party.sign, party.sign_in
        party.sign = lambda record: sign(self.intercept("record", record))
        party.sign_in = lambda view, record: sign_in(view, self.intercept("record", record))
        party.stamp = partial(self._stamp, party.stamp)

    def _stamp(
        self, stamp: Callable[..., Exchange[Signed[TimeToken]]], view: RoundView, *subjects: bytes
    ) -> Exchange[Signed[TimeToken]]:
        if not self.is_target(site := Site("future", TimeToken.tag)):
            return (yield from stamp(view, *subjects))
        self.record_mutation(site)
        token = predict_token(self.node, view, subjects, self.rng.uniform(0.1, 6))
        self.mutator.future_ids.append(token.id)
        return token

    def run(self) -> Process[None]:
        """Send a generated request to a service, at a random time."""
        if not self.is_target(Site("generated", "request")):
            return
        yield self.stage.sleep(self.rng.uniform(0.5, ROUND_DURATION_S * self.stage.rounds))
        routes = [
            (name, endpoint)
            for name, party_type in self.services.items()
            for endpoint in party_type.routes
            if name != self.party
        ]
        signing_routes = [r for r in routes if r[1] in _list_signing_endpoints(self.node.role.role)]
        name, endpoint = self.rng.choice(self.rng.choice([routes, signing_routes or routes]))
        if (request := self.mutator.generate(endpoint.request)) is not None:
            self.record_mutation(Site("generated", request.tag))
            yield self.node.call(Calls((Call(name, endpoint.name, request.encode()),), 1))

    def draft(self, page: Page) -> None:
        page.events = list(self.intercept("ledger", LedgerEvents(tuple(page.events))).events)
        if self.targets and self.rng.random() < 0.5 and self._has_ledger_mutation():
            page.retell()

    def _has_ledger_mutation(self) -> bool:
        return any(mutation.site.kind == "ledger" for mutation in self.mutations)

    def assess(self, number: int, assessments: list[Assessment]) -> list[Assessment]:
        if self.is_target(site := Site("model", "flag")):
            self.record_mutation(site)
            index = self.rng.randrange(len(assessments))
            assessments[index] = replace(assessments[index], flagged=not assessments[index].flagged)
        return assessments

    def aggregate(self, number: int, base: Model, used: list[Update]) -> Model | None:
        if not self.is_target(site := Site("model", "output")):
            return None
        description, model = substitute_model(self.rng, base, used)
        self.record_mutation(site, detail=description)
        return model

    def export_file(self, experiment: bytes, level: Level) -> bytes:
        """Return the party's file, with mutated items, under a trailer that it signs."""
        party, stream = self.node.party, BytesIO()
        frames = list(party.items(experiment, level))
        if self.is_target(Site("generated", "record")):
            self._insert_record(frames)
        if frames and self.is_target(site := Site("file", "item")):
            self._mutate_frames(site, frames)
        party.export(experiment, stream, frames, level)
        return stream.getvalue()

    def _insert_record(self, frames: list[bytes]) -> None:
        """Insert a record of the party's own before the first item of its round or a later one."""
        record_types = _list_round_record_types(self.node.role.role)
        record_type = self.rng.choice(record_types)
        if (record := self.mutator.generate(record_type)) is None:
            return
        item = Item(record.round, Kept(self._sign_record(record)))
        rounds = (getattr(_decode_item(frame), "round", 0) for frame in frames)
        index = next((i for i, number in enumerate(rounds) if number >= item.round), len(frames))
        frames.insert(index, item.encode())
        self.record_mutation(Site("generated", record.tag))

    def _mutate_frames(self, site: Site, frames: list[bytes]) -> None:
        index = self.rng.randrange(len(frames))
        item = _decode_item(frames[index])
        operation = self.rng.choice(("remove", "repeat", "truncate", "edit", "edit", "add", "add"))
        if operation in ("edit", "add") and item is not None:
            mutated = self._mutate_struct(site, item).encode()
            frames[index : index + (operation == "edit")] = [mutated]
            return
        if operation == "remove":
            del frames[index]
        elif operation == "repeat":
            frames.insert(index, frames[index])
        elif operation == "truncate":
            del frames[index:]
        else:
            frames[index] = self.rng.randbytes(len(frames[index]))
        self.record_mutation(site, detail=f"{operation} frame {index}")


def _decode_item(frame: bytes) -> Item | None:
    """Return `None` for a chunk of a retained model."""
    with suppress(DecodeError):
        return Item.decode(frame)
    return None


def _list_round_record_types(role: str) -> list[type[RoundRecord]]:
    classes = (cls for _, cls in sorted(RECORD_TYPES.items()))
    return [cls for cls in classes if issubclass(cls, RoundRecord) and cls.author == role]


def _list_signing_endpoints(role: str) -> list[api.Endpoint[Any, Any]]:
    """Return the endpoints whose request carries a record that `role` signs."""
    names = [f"signed-{cls.tag}" for cls in _list_round_record_types(role)]
    return [
        endpoint
        for endpoint in ENDPOINTS.values()
        if any(name in field.codec.cddl for field in fields(endpoint.request) for name in names)
    ]
