"""`jaxinfer serve`'s reading of a command line, without the start."""

import shlex

from jaxinfer.cli.main import parse
from jaxinfer_server.command import read_options


def options_of(line):
    """The engine's, the server's and the cluster's."""
    return read_options(parse(["serve", *shlex.split(line)]))
