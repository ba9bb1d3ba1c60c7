"""Adapters and drafts, against our own engine."""

import openai
import pytest

from tests.engine.trtllm.conftest import answer
from tests.engine.trtllm.test_settings import configure
from tests.support.local import local_deployment
from tests.support.lora import give_adapter, write_adapter


def arguments_of(*flags):
    return configure(*flags).roles["aggregated"].engine.arguments


def test_adapters_give_our_engines_answers(serving, checkpoint, topology, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
    settings = {"plain": {}, "patterns": patterns, "large": {"r": 65}}
    with (
        local_deployment(checkpoint("llama"), engine={"enable_lora": True}) as ours,
        serving("llama", topology, **arguments_of("--enable-lora")) as theirs,
    ):
        for seed, (name, each) in enumerate(settings.items()):
            write_adapter(checkpoint("llama"), tmp_path / name, seed, **each)
            for deployment in (ours, theirs):
                give_adapter(deployment, name, tmp_path / name)
        names = ("plain", "test", "patterns")
        expected = [answer(ours, model=name) for name in names]
        assert len(set(map(repr, expected))) == len(names)
        assert [answer(theirs, model=name) for name in names * 2] == expected * 2
        with pytest.raises(openai.BadRequestError, match="max_lora_rank"):
            answer(theirs, model="large")


@pytest.mark.parametrize("kind", ["NGram", "DraftTarget"])
def test_drafts_reach_the_library_as_its_own_classes(serving, ours, checkpoint, kind):
    flags = ["--draft-model", checkpoint("llama")] * (kind == "DraftTarget")
    with serving("llama", **arguments_of("--max-draft-tokens", 4, *flags)) as deployment:
        drafts = deployment.workers["aggregated-0"].engine._llm.args.speculative_config
        assert (type(drafts).__name__, drafts.max_draft_len) == (f"{kind}DecodingConfig", 4)
        assert answer(deployment) == answer(ours("llama"))
