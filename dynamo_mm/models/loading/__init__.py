"""From a checkpoint's files to the kernels' layers."""
