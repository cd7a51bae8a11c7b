"""Run a scenario, give its evidence to the real auditor, and judge the audit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from io import BytesIO

from flforensics.audit import Audit
from flforensics.audit.auditor import examine
from flforensics.audit.case import Case
from flforensics.records.evidence import EvidenceFile
from flforensics.records.rounds import Commitment
from flforensics_sim.checker import Judgement, judge
from flforensics_sim.scenario import Scenario
from flforensics_sim.world import World


def scan(files: Mapping[str, bytes]) -> list[EvidenceFile]:
    return [EvidenceFile.scan(f"{n}.flf", partial(BytesIO, data)) for n, data in files.items()]


def audit_and_recover(case: Case, replay: bool = False) -> tuple[Audit, set[bytes]]:
    recovered: set[bytes] = set()
    audit = examine(
        case, lambda docket: recovered.update(s.raw for s in docket.envelopes(Commitment)), replay
    )
    return audit, recovered


@dataclass(frozen=True)
class Simulation:
    world: World
    audit: Audit
    recovered: set[bytes]
    judgement: Judgement


def simulate(scenario: Scenario, seed: int) -> Simulation:
    world = World(scenario, seed)
    world.run()
    case = Case(scan(world.truth.files), world.authority.public_key, world.truth.not_before_us)
    audit, recovered = audit_and_recover(case, world.replay)
    judgement = judge(world.truth, world.stage.terms, audit.to_json(), recovered)
    return Simulation(world, audit, recovered, judgement)
