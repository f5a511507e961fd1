#!/usr/bin/env python
"""`calfnet monitor` on a Ray cluster, with the same options and a task for each file.

ray job submit -- jobs/monitor_archive.py /mnt/recordings --model MODEL --out /mnt/results
"""

import sys

from calfnet.cli import main

if __name__ == "__main__":
    main(["monitor", "--ray", *sys.argv[1:]], prog_name="calfnet")
