"""The HTML report, in a real browser."""

import base64
import random

import pytest
from browser import chromium
from world import eventful_world, scan

from flforensics.audit import Finding, Strength
from flforensics.audit.findings import Rule
from flforensics.investigate import inquire
from flforensics.investigate.grid import FLAGGED, Grid, State
from flforensics.investigate.inquiry import Anchoring
from flforensics.records.access import Decision
from flforensics.records.base import Level
from flforensics.report import wording
from flforensics.report.page import render_page, write_page

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


def eventful(authority=None):
    world = eventful_world()
    files = [scan(data, name) for name, data in world.export().items()]
    return inquire(files, authority or world.authority.public_key)


def large(size=1000):
    """Half the clients take part in each round. One update of them all is omitted."""
    inquiry, draw = eventful(), random.Random(0)
    inquiry.grid, inquiry.anchorings = Grid(), []
    clients, findings = [f"client-{index}" for index in range(size)], inquiry.audit.findings
    for number in range(1, size + 1):
        cells = dict.fromkeys(draw.sample(clients, size // 2), State.USED)
        for client in draw.sample(clients[:50], 10):
            cells[client] = State.EXCLUDED + FLAGGED
            facts = (client, number, client, (draw.randbytes(32).hex(),), f"flagged {client}")
            findings.append(Finding("AUD-33", "client_flagged", Strength.STATISTICAL, *facts))
        cells |= {"client-612": State.UNACCOUNTED} if number == 700 else {}
        inquiry.grid.add_round(number, cells)
        inquiry.anchorings.append(Anchoring(number, False, 0, draw.randrange(10**6), bytes(32)))
    facts = ("server", 700, "client-612", (), "omitted")
    findings.append(Finding("AUD-16", "receipt_omitted", Strength.PROVEN, *facts))
    inquiry.grid.mark(findings[-1])
    return inquiry


def test_every_rule_and_state_has_plain_words():
    assert set(wording.RULES) == {rule.code for rule in Rule}
    assert list(wording.STATES) == list(State)


def test_a_page_is_written_even_if_nothing_could_be_checked():
    assert "No round could be checked" in render_page(eventful(bytes(32)))


def test_names_stay_text_and_nothing_is_fetched(browser, tmp_path):
    inquiry, page = eventful(), tmp_path / "report.html"
    coverage = inquiry.audit.coverage
    coverage.names |= {"client-3": HOSTILE, "client-1": '"><img src=x>\u202e'}
    coverage.strategy = coverage.files[0]["name"] = f"{HOSTILE}\udc80"
    denied = Decision(1, bytes(32), bytes(16), "client-3", Level.ADMIN, False, 0)
    coverage.access.append(denied.to_json("server"))
    write_page(page, inquiry)
    assert browser.open(page) == [page.as_uri()]
    assert browser.text("body").startswith("Unresolved: ")
    for place in ("#map", ".card.statistical", "dl"):
        assert HOSTILE in browser.text(place)
    assert "Denied" in browser.text("body")
    assert "\u202e" not in browser.text("body")
    assert browser.run("return [document.scripts.length, document.images.length]") == [2, 0]
    titles = browser.run("return [...document.querySelectorAll('#map td')].map(c => c.title)")
    assert titles[6] == f"client-3 ({HOSTILE}), round 1: Used; flagged as unusual"
    assert titles[5].startswith("client-2, round 2: Invited, but no update")


def test_a_thousand_clients_by_a_thousand_rounds(browser, tmp_path):
    write_page(page := tmp_path / "report.html", large())
    assert page.stat().st_size < 700_000
    browser.open(page)
    assert browser.run("return document.querySelectorAll('*').length") < 15_000
    marked = browser.run("return document.querySelector('#map .marked').title")
    assert marked.startswith("client-612, round 700: Witnessed, but not in")
    pixel = "return [...overview.getContext('2d').getImageData(139, 36, 1, 1).data]"
    assert browser.run(pixel) == [0x8C, 0x0D, 0x06, 255]
    browser.run("const f = document.querySelector('#find'); f.value = '-999'; f.oninput()")
    assert browser.text("#map tbody th") == "client-999"
    assert base64.b64decode(browser.call("/print")).count(b"/Type /Page\n") in range(2, 13)
