"""calfnet beside its peers. Run each as `python -m benchmarks.NAME` from the checkout."""

# Before Ultralytics is imported, which would leave both sides' processes one thread.
import calfnet  # noqa: F401
