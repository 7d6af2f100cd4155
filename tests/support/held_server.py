"""`jaxinfer` whose model starts to load only once the file $RELEASE_FILE exists."""

import os
import sys
import time
from pathlib import Path

from jaxinfer.cli.main import main
from jaxinfer_convert.progress import phase
from jaxinfer_server import command

real_load = command._Loader.load


def load(loader):
    with phase("Waiting", total=1):
        while not Path(os.environ["RELEASE_FILE"]).exists():
            time.sleep(0.01)
    return real_load(loader)


command._Loader.load = load
sys.exit(main())
