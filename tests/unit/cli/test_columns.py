"""The plain tables of the commands."""

from sisyphus.cli.context import columns


def test_cells_line_up_and_an_empty_column_takes_no_room():
    rows = [("error", None, "a", ""), ("finished", "", "longer", 0), ("", "", "b", "note")]
    assert list(columns(rows, "  ")) == ["  error     a", "  finished  longer  0", "            b       note"]


def test_no_rows_give_no_lines():
    assert list(columns([])) == []


def test_a_users_text_is_not_taken_for_markup_and_is_neither_wrapped_nor_cut(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = "[bold]a[/bold] :smile: " + "word " * 1000 + "end"
    assert list(columns([(text, "[/]")])) == [f"{text}  [/]"]
