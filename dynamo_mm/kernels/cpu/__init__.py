"""The C++ kernels, and oneDNN where those cannot run."""
