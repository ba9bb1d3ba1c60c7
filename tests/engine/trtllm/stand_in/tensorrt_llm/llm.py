import copy
import itertools
import pickle
import threading
from dataclasses import replace

import torch
import transformers as tf

from tensorrt_llm.llmapi import RequestError, TorchLlmArgs
from tensorrt_llm.model import Model
from tensorrt_llm.result import RequestOutput
from tensorrt_llm.sampler import Sampler


class LLM:
    def __init__(self, model, **arguments):
        for key in arguments.keys() - TorchLlmArgs.model_fields.keys():
            raise ValueError(f"LLM got invalid argument: {key}")
        self.args = TorchLlmArgs(model=model, **arguments)
        self.input_processor = _Retokenizer(tf.AutoTokenizer.from_pretrained(model))
        self.model = Model(model)
        if self.args.guided_decoding_backend and self.model.has_tower:
            raise AttributeError("the model has no attribute 'vocab_size_padded'")
        if self.args.speculative_config:
            assert self.args.sampler_type != "TRTLLMSampler" and self.args.disable_overlap_scheduler
        self._adapted = {None: self.model}
        self.has_failed = False  # its executor, which then fails every request
        # For tests: every result, and gates that hold up transfers and steps.
        self.results = []
        self.may_transfer, self.may_step = threading.Event(), threading.Event()
        self.may_transfer.set()
        self.may_step.set()
        self._prefixes = {}
        self._request_ids = itertools.count(1)
        self._one_step = threading.Lock()
        self._is_shutdown = False

    @property
    def tokenizer(self):
        return self.input_processor.tokenizer

    def shutdown(self):
        self._is_shutdown = True

    def generate_async(
        self,
        inputs,
        sampling_params,
        *,
        lora_request=None,
        streaming=False,
        disaggregated_params=None,
        cache_salt=None,
    ):
        if self._is_shutdown:
            raise RuntimeError("LLM is shutting down")
        params, role = sampling_params, disaggregated_params and disaggregated_params.request_type
        if params.end_id is None:
            params.end_id = self.tokenizer.eos_token_id
        if role == "context_only":
            params.max_tokens = 1
        if "prompt_token_ids" in inputs:
            token_ids, extra = inputs["prompt_token_ids"], {}
        else:
            assert isinstance(inputs["prompt"], str)
            token_ids, extra = self.input_processor(inputs, params)
        assert type(token_ids) is list
        too_long = len(token_ids) > self.args.max_num_tokens
        if too_long and not self.args.enable_chunked_prefill and role != "generation_only":
            raise RequestError(
                f"the prompt should not exceed max_num_tokens ({self.args.max_num_tokens})"
            )
        if role:
            self._check_transfer(role, len(token_ids))
        result = RequestOutput(streaming, bool(params.logprobs))
        result.transferring = role == "generation_only"
        self.results.append(result)
        if (task := lora_request and lora_request.lora_int_id) not in self._adapted:
            assert self.args.lora_config
            self._adapted[task] = Model(self.args.model, lora_request.lora_path)
        salt = (cache_salt or "").encode()
        request = (token_ids, extra, params, disaggregated_params, salt, task)
        threading.Thread(target=self._serve, args=(result, *request), daemon=True).start()
        return result

    def _check_transfer(self, role, tokens):
        transfer = self.args.cache_transceiver_config
        assert transfer and transfer.backend, "a split request needs a cache transceiver"
        assert tokens < (transfer.max_tokens_in_buffer or 512), "an overfull buffer deadlocks"
        assert role != "context_only" or self.args.disable_overlap_scheduler

    def _serve(self, result, *request):
        try:
            for response in self._responses(result, *request):
                result.respond(response)
                self.may_step.wait(60)
                if result.aborted():
                    result.respond(([], [], "cancelled", None))
                    return
        except Exception as error:
            result.transferring = False
            if not self._is_shutdown:
                result.respond(RequestError(repr(error)))

    @torch.inference_mode()
    def _responses(self, result, token_ids, extra, params, split, salt, task):
        if len(token_ids) >= (self.args.max_seq_len or 1 << 30):
            raise ValueError("default_max_tokens must be greater than 0")
        model = self._adapted[task]
        data, role = extra.get("multimodal_data", {}), split and split.request_type
        sampler = Sampler(self, params, token_ids)
        key = (tuple(token_ids), repr(extra.get("multimodal_input")), salt, task)
        reused = self._prefixes.get(key) if self.args.kv_cache_config.enable_block_reuse else None
        result.cached_tokens = len(token_ids) - 1 if reused else 0
        if role == "generation_only":
            assert split.ctx_request_id is not None
            assert "image" not in data, "a generation-only request takes no media"
            assert self.model.kind != "llama4" or max(token_ids) < self.model.vocab_size
            self.may_transfer.wait(60)
            state = reused or pickle.loads(split.opaque_state)
            result.transferring = False
        else:
            self._check_spans(token_ids, extra)
            with self._one_step:
                state = reused or model.prefill(token_ids, data)
        self._prefixes[key] = state
        logits, cache = copy.deepcopy(state)
        token, entry = sampler.pick(logits)
        if role == "generation_only":
            (token,), entry = split.first_gen_tokens, None
        while True:
            if self.has_failed:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            reason = sampler.accept(token)
            shown = [] if sampler.hides(token) else [token]
            if role == "context_only" and reason != "stop":
                split = replace(
                    split,
                    first_gen_tokens=[token],
                    ctx_request_id=next(self._request_ids),
                    opaque_state=pickle.dumps(state),
                    mrope_position_ids_handle=object(),  # good on this host only
                )
            yield shown, [entry] if shown and entry and params.logprobs else [], reason, split
            if reason:
                return
            with self._one_step:
                logits = model.decode(token, cache, len(sampler.tokens) - 1, data)
            token, entry = sampler.pick(logits)

    def _check_spans(self, token_ids, extra):
        """Reuse and chunking count a prompt's media rows by these spans."""
        media = [index for index, token in enumerate(token_ids) if token >= self.model.vocab_size]
        in_pieces = self.args.enable_chunked_prefill or self.args.kv_cache_config.enable_block_reuse
        if media and in_pieces:
            assert self.model.kind != "llama4"
            spans = extra["multimodal_input"]
            runs = zip(spans.multimodal_positions, spans.multimodal_lengths, strict=True)
            assert media == [start + i for start, length in runs for i in range(length)]


class _Retokenizer:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, inputs, sampling_params):
        return self.tokenizer.encode(inputs["prompt"]), {}
