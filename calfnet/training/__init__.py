"""The one loop behind dense, sparsity and fine-tune stages."""
