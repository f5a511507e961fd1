#!/usr/bin/env python3
"""A comparison as a Ray job. It takes the arguments of `calfnet compare`:

ray job submit -- jobs/compare.py --recipe mounting --data s3://barn/mounting
"""

import sys

from calfnet.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]], prog_name="calfnet")
