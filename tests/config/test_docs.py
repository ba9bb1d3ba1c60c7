import re
from pathlib import Path

from dynamo_mm.cli.serve_flags import FLAGS
from dynamo_mm.cli.serve_options import _DEFAULTS
from dynamo_mm.config.engine_keys import SETTINGS

PAGE = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")


def test_every_flag_and_key_is_documented():
    names = {name for flag in FLAGS.values() for name in flag.names} | SETTINGS.keys()
    assert names <= set(re.findall(r"[\w.-]+", PAGE))


def test_documented_defaults_are_the_real_ones():
    documented = dict(re.findall(r"\| `(--[\w-]+)` \| `?([^|`]+)`? \|", PAGE))
    for name, flag in FLAGS.items():
        if name in _DEFAULTS:
            default = str(_DEFAULTS[name]).removesuffix(".0")
            assert (name, documented.get(flag.names[0])) == (name, default)
