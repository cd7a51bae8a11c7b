"""Tombstones in process: what an export withholds, what the audit reports, what is planned."""

import io

import pytest
from world import World, refused, scan, shifted

from flforensics.audit import audit
from flforensics.investigate import erasure_plan
from flforensics.investigate.erasure_plan import analyze_usage, plan_erasure
from flforensics.investigate.inquiry import inquire
from flforensics.records import api
from flforensics.records.base import Level, Reason
from flforensics.records.evidence import Item
from flforensics.records.private import Disclosure
from flforensics.records.retention import Hold, Owner, Retained, Tombstone
from flforensics.report.page import render_page
from flforensics.report.text import audit_lines


def train_rounds(sample_counts_by_round, **terms):
    """Each dict gives the sample count of every client that replies in one round."""
    world = World(4, **terms).start(len(sample_counts_by_round))
    for sample_counts in sample_counts_by_round:
        world.open()
        replies = []
        for index, sample_count in sample_counts.items():
            client = f"client-{index}"
            replies.append(world.reply(client, shifted(world.model, index + 1), sample_count))
            if world.terms.escrow:
                request = api.Deposit(world.opened.admission, client, 0, api.Part(b"data", True))
                world.ask("escrow", api.DEPOSIT, request)
        world.conclude(replies)
    return world.finish()


BALANCED = {0: 10, 1: 10, 2: 10}
WITHOUT_FIRST = {1: 10, 2: 10, 3: 10}


@pytest.fixture
def escrowed_world():
    return train_rounds([BALANCED, BALANCED], escrow="escrow")


def register_and_sync(world, *records):
    for record in records:
        world.register(record)
    for custodian in ("server", "escrow"):
        world.run(world[custodian].sync())


def export_private(world, custodian, items=None):
    world[custodian].export(world.experiment, stream := io.BytesIO(), items, Level.INVESTIGATOR)
    return stream.getvalue()


def scan_files(world, **replacements):
    return [scan(content, name) for name, content in (world.export() | replacements).items()]


def audit_files(world, **replacements):
    return audit(scan_files(world, **replacements), world.authority.public_key)


def audit_private(world):
    return audit_files(
        world, **{name: export_private(world, name) for name in ("server", "escrow")}
    )


def get_outcome(result):
    """Return the verdict, the parties with a pending erasure, and the last tombstone's statuses."""
    assert {finding.code for finding in result.findings} <= {"erasure_pending"}
    statuses = result.coverage.erased[-1]["custodians"]
    parties = sorted(finding.party for finding in result.findings)
    return result.verdict, parties, statuses["server"], statuses["escrow"]


def withdraw(world, client):
    return world.ask("escrow", api.WITHDRAW, api.Withdraw(world.experiment, 1, client, 0))


def test_audit_reports_each_custodian_separately(escrowed_world):
    world = escrowed_world
    register_and_sync(world, Tombstone(world.experiment, 1, None, 1))
    expected = ("unresolved", ["escrow", "server"], "pending", "pending")
    assert get_outcome(audit_private(world)) == expected
    world.server.obey_tombstones()
    result = audit_private(world)
    assert get_outcome(result) == ("unresolved", ["escrow"], "carried_out", "pending")
    private_files = {name: export_private(world, name) for name in ("server", "escrow")}
    page = render_page(inquire(scan_files(world, **private_files), world.authority.public_key))
    for report in (" ".join(" ".join(audit_lines(result)).split()), page):
        assert "server: carried out" in report
        assert "escrow: NOT carried out" in report
    world["escrow"].obey_tombstones()
    assert get_outcome(audit_private(world)) == ("verified", [], "carried_out", "carried_out")
    world.server.is_purge_pending = True
    assert get_outcome(audit_private(world)) == ("unresolved", ["server"], "pending", "carried_out")


def test_audit_shows_nothing_from_older_public_or_silent_files(escrowed_world):
    world, expected = escrowed_world, ("verified", [], "not_shown", "not_shown")
    older_files = {name: export_private(world, name) for name in ("server", "escrow")}
    register_and_sync(world, Tombstone(world.experiment, 1, None, 1))
    assert get_outcome(audit_files(world, **older_files)) == expected
    assert get_outcome(audit_files(world)) == expected
    assert get_outcome(audit_files(world, escrow=export_private(world, "escrow", []))) == expected


def test_audit_does_not_accept_a_statement_signed_by_another_party(escrowed_world):
    world = escrowed_world
    register_and_sync(world, Tombstone(world.experiment, 1, None, 1))
    world["escrow"].obey_tombstones()
    world["escrow"].sign = lambda record: world.sign("server", record)
    result = audit_files(world, escrow=export_private(world, "escrow"))
    assert result.coverage.erased[0]["custodians"]["escrow"] == "not_shown"


@pytest.mark.parametrize("client", [None, "client-0"])
@pytest.mark.parametrize("deletes_models", [False, True])
def test_audit_reports_a_file_that_contains_covered_data(escrowed_world, client, deletes_models):
    """Such a file has no erasure statement: it is what an exporter that never withholds writes."""
    world = escrowed_world
    for retained in world.server.vault.inventory(1) if deletes_models else ():
        if retained.owner is not Owner.INITIAL and client in (None, retained.client):
            world.server.vault.destroy(1, retained.owner, retained.client)
    items = list(world.server.items(world.experiment, Level.INVESTIGATOR))
    register_and_sync(world, Tombstone(world.experiment, 1, client, 1))
    result = audit_files(world, server=export_private(world, "server", items))
    assert get_outcome(result) == ("unresolved", ["server"], "pending", "not_shown")
    assert "still contains" in result.findings[0].message


def test_export_and_withdrawal_withhold_covered_data_unless_held(escrowed_world):
    world = escrowed_world
    [samples, _] = world.server.vault.disclosures.scan(1, "client-0")

    def list_exported_data():
        items = [item for item in scan(export_private(world, "server")).items() if item.round == 1]
        clients = {item.body.client for item in items if isinstance(item.body, Retained)}
        disclosures = [item for item in items if isinstance(item.body, Disclosure)]
        return "client-0" in clients, Item(1, samples) in disclosures, "client-1" in clients

    register_and_sync(world, Tombstone(None, None, "client-0", 1))
    assert list_exported_data() == (False, False, True)
    with refused(Reason.UNKNOWN_ROUND, "a tombstone covers that deposit"):
        withdraw(world, "client-0")
    assert withdraw(world, "client-1").data == b"data"
    register_and_sync(world, Hold(world.experiment, True, 2))
    assert list_exported_data() == (True, True, True)
    assert withdraw(world, "client-0").data == b"data"
    held_files = {name: export_private(world, name) for name in ("server", "escrow")}
    register_and_sync(world, Hold(world.experiment, False, 3))
    assert get_outcome(audit_files(world, **held_files)) == ("verified", [], "held", "held")
    assert audit_private(world).verdict == "unresolved"


def test_audit_lists_rounds_from_which_an_erased_update_can_be_derived(escrowed_world):
    world = escrowed_world
    tombstones = (Tombstone(world.experiment, 1, None, 1), Tombstone(None, None, "client-0", 2))
    register_and_sync(world, *tombstones)
    world.server.obey_tombstones()
    erased = audit_files(world).coverage.erased
    assert [order["derivable_rounds"] for order in erased] == [[], [2]]


def create_plan(world, client, round_number=None, is_private=True):
    replacements = {"server": export_private(world, "server")} if is_private else {}
    usage = analyze_usage(scan_files(world, **replacements), world.authority.public_key)
    directory = world["registry"].directory
    return plan_erasure(directory, world.server.charter, usage, client, round_number)


@pytest.mark.parametrize(
    ("second_round", "has_state", "erased_rounds", "lost_replays"),
    [
        (BALANCED, False, [2], [2, 3]),
        (BALANCED, True, [2], [2, 3, 4, 5]),
        ({0: 10}, False, [2, 3], [2, 3, 4]),
        ({0: 21, 1: 10, 2: 10}, False, [2, 3], [2, 3, 4]),
        ({0: 10}, True, [2, 3, 4, 5], [2, 3, 4, 5]),
        ({0: 0, 1: 10}, False, [], [2]),  # rejected, so nothing else depends on the update
        (WITHOUT_FIRST, False, [], []),
    ],
)
def test_plan_erases_the_rounds_that_reveal_the_update(
    monkeypatch, second_round, has_state, erased_rounds, lost_replays
):
    world = train_rounds([WITHOUT_FIRST, second_round, *[WITHOUT_FIRST] * 3])
    if has_state:
        monkeypatch.setattr(erasure_plan, "_may_have_state", lambda _: True)
    plan = create_plan(world, "client-0")
    assert (plan.erased_rounds, plan.verified_rounds) == (erased_rounds, lost_replays)
    assert (plan.unverified_rounds, plan.mismatches) == ([], [])
    for number in plan.new_tombstone_rounds:
        world.register(Tombstone(world.experiment, number, None, 1))
    world.register(Tombstone(None, None, "client-0", 2))
    world.run(world.server.sync())
    world.server.obey_tombstones()
    files = scan_files(world, server=export_private(world, "server"))
    assert audit(files, world.authority.public_key).verdict == "verified"
    if not has_state:
        replayed = audit(files, world.authority.public_key, replay=True).coverage.replayed
        assert replayed == [number for number in range(1, 6) if number not in lost_replays]


def test_plan_treats_an_unknown_weight_as_dominant():
    plan = create_plan(train_rounds([BALANCED, *[WITHOUT_FIRST] * 3]), "client-0", is_private=False)
    assert (plan.erased_rounds, plan.successor_rounds) == ([1, 2], [2])
    assert (plan.verified_rounds, plan.unverified_rounds) == ([], [1, 2, 3])


def test_plan_treats_a_selected_update_as_dominant():
    world = World(3).start(2)
    world.open()
    intake, replies = (
        world.intake(),
        [world.reply(c, shifted(world.model, i + 1)) for i, c in enumerate(world.clients)],
    )
    for reply in replies:
        intake.offer(reply)
    world.model = intake.select(None)[0].model
    intake.conclude(world.model)
    world.open()
    world.conclude([world.reply("client-2")])
    world.finish()
    assert create_plan(world, "client-0").erased_rounds == [1, 2]
    assert create_plan(world, "client-1").erased_rounds == [1]


def test_plan_has_only_the_mismatches_that_the_erasure_would_hide():
    world = train_rounds([BALANCED] * 3)
    world.server.vault.keep(2, Owner.CLIENT, "client-1", shifted(world.model, 9))
    for number, expected in ((1, ["retained_altered"]), (2, ["retained_altered"]), (3, [])):
        assert [f.code for f in create_plan(world, None, number).mismatches] == expected
