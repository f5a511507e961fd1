#!/usr/bin/env python3
"""The pruning sweep as a Ray job. It takes the options of `calfnet sweep`:

ray job submit jobs/prune_sweep.py
ray job submit -- jobs/prune_sweep.py --data s3://barn/calves --set imgsz=320
"""

import sys

from calfnet.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]], prog_name="calfnet")
