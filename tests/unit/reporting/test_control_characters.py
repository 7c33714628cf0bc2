"""Names reach CSV and Markdown without control characters, and otherwise unchanged."""

import csv

from hypothesis import given, settings
from hypothesis import strategies as st

from plantcompress.reporting.csv_export import render_csv
from plantcompress.reporting.markdown import escape_markdown


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Ll"]), min_size=1))
def test_name_stays_on_one_printable_line(name):
    _, row, _ = render_csv([{"name": name}]).split("\n")
    assert row.isprintable()
    assert escape_markdown(name).isprintable()


def test_spaces_and_joiners_of_other_scripts_are_kept():
    name = "葉\u3000病 برگ\u200cگل"
    assert list(csv.reader(render_csv([{"name": name}]).splitlines())) == [["name"], [name]]
