import platform
import subprocess
import sys

import pytest

FREED_ON_A_THREAD = """import threading, psutil
from calfnet import hardware
hardware.keep_freed_memory()
thread = threading.Thread(target=lambda: [b"x" * 2**24 for _ in range(32)])
thread.start()
thread.join()
held = psutil.Process().memory_info().rss
hardware.release_freed_memory()
print((held - psutil.Process().memory_info().rss) // 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_what_another_thread_freed_is_kept_until_it_is_released():
    assert int(subprocess.check_output([sys.executable, "-c", FREED_ON_A_THREAD])) > 400
