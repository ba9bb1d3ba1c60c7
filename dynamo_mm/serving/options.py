"""The product's own options, which every API takes beside its own fields."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from dynamo_mm.serving.body import Body, Items, Label, TokenId, refused

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_TokenKey = Annotated[TokenId, Field(strict=False)]  # JSON's keys are always strings
_Bias = Annotated[float, Field(ge=-100, le=100, strict=True)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NvExt(Body):
    unserved = refused(
        "backend_instance_id prefill_worker_id decode_worker_id token_data use_raw_prompt "
        "max_thinking_tokens guided_json guided_regex guided_choice guided_grammar"
    )

    extra_fields: Items[Literal["worker_id", "timing"]] = Field(default_factory=list)
    cache_salt: Label | None = None
    ignore_eos: bool = False
    greed_sampling: bool = False


class ModelRequest(Body):
    model: Label | None = None
    priority: int = Field(0, ge=-(2**31), lt=2**31)  # as in vLLM, the lowest goes first


class SamplingOptions(ModelRequest):
    """None leaves a value to the model's generation_config.json."""

    unserved = refused(
        "kv_transfer_params logits_processors prompt_embeds use_beam_search "
        "truncate_prompt_tokens guided_grammar structural_tag grammar json_schema mirostat "
        "moderation logprob_token_ids return_tokens_as_token_ids repetition_detection "
        "disaggregated_params dry_multiplier xtc_probability dynatemp_range"
    ) | refused(
        "max_tokens max_completion_tokens max_output_tokens max_new_tokens stop_sequences n tools "
        "system instructions response_format structured_outputs guided_json guided_regex "
        "guided_choice logprobs prompt_logprobs reasoning_effort n_predict num_predict "
        "output_format regex ebnf lora_path add_special_tokens",
        "It belongs to another API; /openapi.json lists the fields of this one.",
    )

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[_TokenKey, _Bias] = Field(default_factory=dict, max_length=4096)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = Field(
        None, validation_alias=AliasChoices("seed", "random_seed")
    )
    min_tokens: int = Field(0, ge=0, lt=2**31)
    ignore_eos: bool = False
    stop: StopString | Annotated[Items[StopString], Field(max_length=64)] = Field(
        default_factory=list
    )
    stop_token_ids: Items[TokenId] = Field(default_factory=list, max_length=256)
    allowed_token_ids: Annotated[Items[TokenId], Field(min_length=1)] | None = None
    bad_words: Items[Annotated[str, Field(pattern=r"\S", max_length=256)]] = Field(
        default_factory=list, max_length=1024
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Label | None = None
    nvext: NvExt = Field(default_factory=NvExt)


class PromptOptions(Body):
    unserved = refused("chat_template", "Start the server with --chat-template.")

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    video_pruning_rate: Annotated[float, Field(ge=0, lt=1)] | None = None


class PoolingOptions(ModelRequest, PromptOptions):
    unserved = refused("late_chunking rank_fields raw_scores") | refused("task", "Use prompt_name.")

    truncate_prompt_tokens: TokenCount | Literal[-1] | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    truncation_side: Literal["left", "right", "Left", "Right"] = Field(
        "right", validation_alias=AliasChoices("truncation_side", "truncation_direction")
    )
    # Whether vectors are normalized and scores go through a sigmoid, if not as the model says.
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize")
    )
    prompt_name: Label | None = None
    instruction: str | None = None  # in place of a named prompt
    cache_salt: Label | None = None
