import pytest

from grms_luigi.config.editor import ConfigFile


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("[grms]", "[grms]\ntop-n = 5\n"),
        ("[core]\na = 1\n", "[core]\na = 1\n\n[grms]\ntop-n = 5\n"),
        ("[grms]\ntop_n: 1\n  # why\nTable = a\n", "[grms]\ntop-n = 5\n  # why\nTable = a\n"),
        ("[grms]\n  top-n = 1\n  table = a\n", "[grms]\n  top-n = 5\n  table = a\n"),
        ("[grms]\nTop-N = 1\n\n# next\n[core]\n", "[grms]\nTop-N = 1\ntop-n = 5\n\n# next\n[core]\n"),
    ],
    ids=["no_final_newline", "new_section", "indented_comment", "indented_keys", "new_key"],
)
def test_replace_values_keeps_other_lines(text, expected_text, newline):
    config = ConfigFile("luigi.cfg", f"# header\n{text}".replace("\n", newline))
    assert config.replace_values("grms", {"top_n": "5"}).text == f"# header\n{expected_text}".replace("\n", newline)
