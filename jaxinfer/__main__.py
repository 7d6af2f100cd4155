import sys

from jaxinfer.cli.main import main

sys.exit(main())
