from world import eventful_world, scan

from flforensics.report import contents, text


def test_printable_escapes_controls_and_keeps_letters():
    assert text.printable("é病\r\x9b\u2028\u202e\udc80") == r"é病\r\x9b\u2028\u202e\udc80"


def test_a_ratio_is_never_rounded_up_to_perfect():
    assert list(map(text.ratio, [None, 0, 0.99999, 1])) == ["n/a", "0.000", "0.999", "1.000"]


def test_rounds_are_given_as_spans():
    assert text.in_rounds([2, 2]) == "round 2"
    assert text.in_rounds([7, 1, 3, 2]) == "rounds 1-3, 7"


def test_a_time_beyond_the_calendar_is_still_shown():
    assert contents.timestamp(0) == "1970-01-01 00:00:00Z"
    assert contents.timestamp(2**63 - 1) == f"{2**63 - 1} us"


def test_an_empty_manifest_shows_its_size(world):
    world.open()
    lines = contents.file_lines(scan(world.finish().export()["witness"]), 1)
    assert any("manifest" in line and "size=0" in line for line in lines)


def test_the_report_lists_who_was_absent_or_never_invited(world):
    world.open(["client-0", "client-1"])
    world.conclude([world.reply("client-0")])
    lines = list(text.audit_lines(world.finish().audit()))
    assert "Absent        client-1 was invited and has no receipt in round 1" in lines
    assert "Never invited client-2" in lines


def test_inspect_heads_the_end_record_apart_from_the_rounds():
    files = eventful_world().export()
    for name in ("server", "witness", "validator-0"):
        lines = contents.file_lines(scan(files[name]), None)
        headings = [line for line in lines if line.startswith(("round", "end"))]
        assert headings == ["round 1", "round 2", "end record (--round 3)"]
