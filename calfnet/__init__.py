"""Small, fast detectors of calf behaviour and cow mounting from barn cameras."""

from calfnet.environment import keep_libraries_offline

keep_libraries_offline()
