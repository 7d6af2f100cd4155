import re

from deployment import ROOT


def test_every_quoted_message_is_in_the_source():
    """People search the page for what they were shown, so a reworded message must change there."""
    packages = "jaxinfer", "server", "checkpoints_convert"
    source = "".join(file.read_text() for name in packages for file in (ROOT / name).rglob("*.py"))
    source = re.sub(r'"\n +f?"', "", source)  # joins the lines of a long string
    quotes = re.findall(r"^> (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    parts = [part.strip() for quote in quotes for part in quote.split("...")]
    assert parts
    assert [part for part in parts if part not in source] == []
