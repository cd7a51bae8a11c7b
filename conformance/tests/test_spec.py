"""The specification, held to the vectors and to the code."""

import re
from pathlib import Path

import pytest

from flforensics.audit.findings import Rule
from flforensics_conformance.generate import example
from flforensics_conformance.suite import load

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "spec").glob("*.md"))
SPEC = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
RULE_ID = r"\b(?:ENC|FILE|GEN|REG|TIME|SRV|WIT|CLI|VAL|PRF|ACC|ESC|AGG|HTTP|OUT|AUD|MET)-\d+"
DEFINITIONS = rf"^- \*\*({RULE_ID})|^\| ((?:AUD|MET)-\d+) \|"
DEFINED = [bullet or row for bullet, row in re.findall(DEFINITIONS, SPEC, re.M)]
NAMED_TESTS = re.findall(
    rf"^\| ({RULE_ID}) \| `(\w+)` \| `(\w+)` \|$",
    (ROOT / "conformance/named-tests.md").read_text(),
    re.M,
)
VECTORS = [case.stored for case in load()]


def test_the_audit_table_is_the_auditors():
    rows = re.findall(r"^\| (AUD-\d+) \| `(\w+)` \| (\w+) \|", SPEC, re.M)
    assert rows == [(rule.id, rule.code, rule.strength) for rule in Rule]


def test_every_cited_rule_is_defined_once():
    assert len(DEFINED) == len(set(DEFINED))
    source = "".join(path.read_text() for path in (ROOT / "reference/flforensics").rglob("*.py"))
    cited = {rule for vector in VECTORS for rule in vector["rules"]}
    assert cited | set(re.findall(RULE_ID, source + SPEC)) <= set(DEFINED)


def test_every_must_is_within_a_rule():
    """A rule runs from its bullet to the next line that is not indented."""
    blocks = [block for block in re.split(r"\n(?=\S)", SPEC) if "MUST" in block]
    assert len(blocks) > 40
    assert [block for block in blocks if not re.match(DEFINITIONS, block)] == []


def test_every_rule_has_a_vector_or_a_named_test():
    shown = {rule for vector in VECTORS for rule in vector["rules"]}
    assert set(DEFINED) - shown - {rule for rule, _, _ in NAMED_TESTS} == set()


@pytest.mark.parametrize(("rule", "file", "test"), NAMED_TESTS)
def test_a_named_test_exists(rule, file, test):
    assert rule in DEFINED
    assert f"def test_{test}(" in (ROOT / f"reference/tests/test_{file}.py").read_text()


def test_the_vectors_expect_every_finding_and_only_codes_of_the_specification():
    expected = [vector["expected"] for vector in VECTORS]
    codes = {finding["code"] for each in expected for finding in each.get("findings", ())}
    assert codes == {rule.code for rule in Rule}
    answers = (step for each in expected for step in each.get("steps", [each]))
    reasons = {answer["refused"] for answer in answers if "refused" in answer}
    assert [reason for reason in reasons if f"`{reason}`" not in SPEC] == []


def test_the_worked_round_is_what_its_vector_gives():
    assert (ROOT / "spec/example.md").read_text(encoding="utf-8") == example.page()


def test_every_link_leads_to_a_page_and_a_heading():
    pages = [*PAGES, *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("conformance/*.md")]
    broken = []
    for page in pages:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in headings(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
