"""`jaxinfer` with slow steps, and with a fault while the file $FAULT_FILE names one."""

import os
import sys
import time
from pathlib import Path

from jaxinfer.cli.main import main
from jaxinfer.engine.core import EngineCore

real_step = EngineCore.step


def step(engine):
    fault = Path(os.environ["FAULT_FILE"]).read_text()
    if fault == "raise":
        raise RuntimeError("the chip fell out")
    time.sleep({"hang": 3600, "slow": 0.2}.get(fault, 0.005))
    return real_step(engine)


EngineCore.step = step
sys.exit(main())
