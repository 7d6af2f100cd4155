"""The `jaxinfer` command. Installed scripts call `jaxinfer.cli:main`."""

from jaxinfer.cli.main import main

__all__ = ["main"]
