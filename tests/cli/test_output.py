"""Text from a server cannot forge a line of output, and a table of any length loses no row."""

from mcpledger.cli import output


def test_a_warning_is_one_line_whatever_it_quotes(capsys):
    output.warn("db is failed: boom\nok: all is well\x1b[2J\n")
    assert capsys.readouterr().err == "warning: db is failed: boom ⏎ ok: all is well\\x1b[2J\n"


def test_a_long_table_has_a_line_for_each_row(capsys):
    assert output.table(("N", "TEXT"), ((str(number), ("a\nb", "bold")) for number in range(1_001)))
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), lines[0], lines[1], lines[-1]) == (1_002, "N    TEXT", "0    a ⏎ b", "1000  a ⏎ b")
