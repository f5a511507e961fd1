#!/usr/bin/env python
"""`calfnet data frames` on a Ray cluster, with the same options.

ray job submit -- jobs/choose_frames.py /mnt/recordings --count 500 --out /mnt/to-label
"""

import sys

from calfnet.cli import main

if __name__ == "__main__":
    main(["data", "frames", "--ray", *sys.argv[1:]], prog_name="calfnet")
