"""Dense convolution layers as implicit matrix products, on Hopper's tensor cores."""
