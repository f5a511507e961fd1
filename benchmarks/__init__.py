"""calfnet beside its peers. Run each as `python -m benchmarks.NAME` from the checkout."""
