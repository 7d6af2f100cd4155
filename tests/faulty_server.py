"""`jaxinfer` with slow steps, and with a fault while the file $FAULT_FILE names one."""

import os
import sys
import time
from pathlib import Path

from jaxinfer.cli import main
from jaxinfer.engine import Engine

real_step = Engine.step


def step(engine):
    fault = Path(os.environ["FAULT_FILE"]).read_text()
    if fault == "raise":
        raise RuntimeError("the chip fell out")
    time.sleep({"hang": 3600, "slow": 0.2}.get(fault, 0.005))
    return real_step(engine)


Engine.step = step
sys.exit(main())
