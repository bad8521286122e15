import re

import pytest

from hpcenergy.cli import main
from support.repeats import command

PARSERS = {"": main.parser(), **main.parser().commands}


def help_of(capsys, name):
    return command(capsys, *name.split(), "--help").out


def sections(text):
    """Return the lines under each title that start an entry."""
    found = re.findall(r"^(\S.*):\n((?: .*\n)+)", text, re.MULTILINE)
    return {title: re.findall(r"^  (\S.*)", lines, re.MULTILINE) for title, lines in found}


def flags(entries):
    return [re.search(r"--[\w-]+", entry)[0] for entry in entries if re.match(r"(-\w, )?--\w", entry)]


@pytest.fixture(autouse=True)
def _at_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("name", PARSERS)
def test_help_shows_each_option_once_in_short_lists_within_80_columns(capsys, name):
    text = help_of(capsys, name)
    lists = [flags(entries) for entries in sections(text).values()]
    options = [one for one in PARSERS[name].params if one.param_type_name == "option" and not one.hidden]
    assert sorted(flag for each in lists for flag in each) == sorted(
        ["--help", *(max(option.opts, key=len) for option in options)]
    )
    assert max(map(len, lists)) <= 9
    assert max(map(len, text.splitlines())) <= 80
    assert "<str>" not in text


@pytest.mark.parametrize("name", ["", "summarize", "compare", "scaling", "study", "report"])
def test_a_few_common_options_come_first(capsys, name):
    title, entries = next(pair for pair in sections(help_of(capsys, name)).items() if flags(pair[1]))
    assert title == "Common options"
    assert 3 <= len(entries) <= 6


def test_each_command_is_in_one_group_with_its_whole_description_on_one_line(capsys):
    groups = [entries for title, entries in sections(help_of(capsys, "")).items() if "Commands" in title]
    listed = [tuple(entry.split(maxsplit=1)) for entries in groups for entry in entries]
    whole = [(name, parser.help.split("\n\n")[0]) for name, parser in main.parser().commands.items()]
    assert len(groups) > 1
    assert sorted(listed) == sorted(whole)
