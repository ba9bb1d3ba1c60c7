import llguidance.hf
import numpy as np
import torch
import transformers as tf

from tensorrt_llm.result import Logprob


class Sampler:
    def __init__(self, llm, params, prompt):
        self.is_native = llm.args.sampler_type == "TRTLLMSampler"
        self.tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._params = params
        self._generator = (
            torch.Generator().manual_seed(params.seed or 0) if self.is_native else None
        )
        self._matcher = None
        if params.guided_decoding and llm.args.guided_decoding_backend:
            assert llm.args.guided_decoding_backend == "llguidance", "xgrammar reads no Lark"
            vocabulary = llguidance.hf.from_tokenizer(llm.tokenizer, llm.model.vocab_size)
            grammar = llguidance.LLMatcher.grammar_from_lark(params.guided_decoding.grammar)
            self._matcher = llguidance.LLMatcher(vocabulary, grammar)

    def pick(self, logits):
        """The token, and its entry for `logprobs`."""
        params, scores = self._params, logits.clone()
        if self.is_native:
            self._penalize(scores)
        if self._generated < (params.min_tokens or 0) and params.end_id >= 0:
            scores[params.end_id] = -torch.inf
        if self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            scores[torch.tensor(allowed == 0)] = -torch.inf
        token = int(scores.argmax()) if params._greedy_decoding else self._draw(scores)
        logprobs = logits.log_softmax(-1)
        shown = [token] if self.is_native else logprobs.topk(params.logprobs or 0).indices.tolist()
        return token, {t: Logprob(float(logprobs[t]), rank) for rank, t in enumerate(shown, 1)}

    def accept(self, token):
        """The finish reason."""
        params = self._params
        self.tokens.append(token)
        if self._matcher:
            self._matcher.consume_token(token)
        if token == params.end_id or token in (params.stop_token_ids or ()):
            return "stop"
        return "length" if self._generated >= params.max_tokens else None

    def hides(self, token):
        if token == self._params.end_id:
            return self.is_native
        stops = self._params.stop_token_ids or ()
        return token in stops and not self._params.include_stop_str_in_output

    @property
    def _generated(self):
        return len(self.tokens) - self._prompt_length

    def _penalize(self, scores):
        params, size = self._params, len(scores)
        tokens = torch.tensor(self.tokens).clamp(max=size)
        seen = tokens.bincount(minlength=size + 1)[:size] > 0
        factor = params.repetition_penalty or 1
        scores[seen] = torch.where(scores > 0, scores / factor, scores * factor)[seen]
        counts = tokens[params.prompt_ignore_length or 0 :].bincount(minlength=size + 1)[:size]
        scores -= (params.frequency_penalty or 0) * counts
        scores -= (params.presence_penalty or 0) * (counts > 0)

    def _draw(self, scores):
        params = self._params
        scores = scores[None] / (params.temperature or 1)
        if self.is_native and params.min_p:
            scores = tf.MinPLogitsWarper(params.min_p)(None, scores)
        if params.top_k:
            scores = tf.TopKLogitsWarper(params.top_k)(None, scores)
        scores = tf.TopPLogitsWarper(params.top_p or 1.0)(None, scores)
        return int(torch.multinomial(scores[0].softmax(-1), 1, generator=self._generator))
