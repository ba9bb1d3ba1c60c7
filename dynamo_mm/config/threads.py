"""The variables that OpenMP reads when torch is imported."""

from collections.abc import MutableMapping


def shorten_spinning(environment: MutableMapping[str, str]) -> None:
    """At the default of 300,000, one busy program on the host slows every step manyfold."""
    if "OMP_WAIT_POLICY" not in environment:
        environment.setdefault("GOMP_SPINCOUNT", "10000")
