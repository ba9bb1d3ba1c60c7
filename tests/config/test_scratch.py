"""Temporary folders outlive no owner for long."""

import subprocess
import sys

from dynamo_mm.scratch import scratch_folder

KILLED = """
import os, sys
from dynamo_mm.scratch import scratch_folder
with scratch_folder("dmm", sys.argv[1]):
    os.kill(os.getpid(), 9)
"""


def test_only_the_folders_of_dead_owners_are_removed(tmp_path):
    (foreign := tmp_path / "dmm-of-another-program").mkdir()
    with scratch_folder("dmm", str(tmp_path)) as living:
        subprocess.run([sys.executable, "-c", KILLED, tmp_path])
        assert len(list(tmp_path.iterdir())) == 3
        with scratch_folder("dmm", str(tmp_path)) as new:
            assert set(tmp_path.iterdir()) == {foreign, living, new}
    assert list(tmp_path.iterdir()) == [foreign]
