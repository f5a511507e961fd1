"""Label formats, checks, splits, frames from video and the synthetic pen."""
