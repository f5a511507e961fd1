"""Small, fast detectors of calf behaviour and cow mounting from barn cameras."""

import lazy_loader

from calfnet.environment import keep_libraries_offline
from calfnet.threads import claim_cores

keep_libraries_offline()
claim_cores()
# The names in __init__.pyi load their libraries when they are first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
