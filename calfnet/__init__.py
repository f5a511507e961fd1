"""Small, fast detectors of calf behaviour and cow mounting from barn cameras."""

from calfnet.environment import keep_libraries_offline
from calfnet.threads import claim_cores

keep_libraries_offline()
claim_cores()
