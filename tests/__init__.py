import os

# Test processes share cores, where a spinning OpenMP thread starves the one that it waits for.
if "PYTEST_VERSION" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
