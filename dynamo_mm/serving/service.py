"""One model, as a frontend serves it."""

import time
from functools import cache
from typing import TYPE_CHECKING, Any

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.media.pipeline import MediaCommons, MediaPipeline
from dynamo_mm.router.interface import Backend
from dynamo_mm.serving.activity import Activity
from dynamo_mm.serving.adapters import Adapter, open_adapter
from dynamo_mm.serving.ask import Ask
from dynamo_mm.serving.facts import ModelFacts, read_facts
from dynamo_mm.serving.fingerprint import digest_of, model_digest
from dynamo_mm.serving.generator import TextGenerator
from dynamo_mm.serving.output.vocabulary import InputVocabulary, Vocabulary
from dynamo_mm.serving.pooling.pooler import Pooler
from dynamo_mm.serving.pooling.prompts import PoolingPrompts
from dynamo_mm.serving.prompt.builder import PromptBuilder
from dynamo_mm.serving.prompt.sampling import SamplingRules
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.speech.prompts import SpeechPrompts
from dynamo_mm.serving.speech.transcription import Transcriber

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

_LEAST_COUNTED_TOKENS = 262_144


class Service:
    def __init__(
        self, config: FrontendConfig, model: "Model", backend: Backend, commons: MediaCommons
    ) -> None:
        self._begin(config, backend, read_facts(model), model_digest(model, config))
        self._adaptable_layers = cache(model.adaptable_layers)
        tokenizer = model.load_tokenizer()
        tokenizer.chat_template = config.chat_template or tokenizer.chat_template
        adapter = model.load_adapter(tokenizer)
        self.vocabulary = (InputVocabulary if model.pooling else Vocabulary)(
            tokenizer, model.shape.vocab_size
        )
        self.media = MediaPipeline(config, model, adapter, lambda: backend.towers_on_gpu, commons)
        if adapter and "image" in adapter.markers:
            has_doctags = "<doctag>" in tokenizer.get_added_vocab()
            self.page_facts["page_format"] = "doctags" if has_doctags else model.page_format
            self.page_facts["page_edge"] = adapter.page_edge({})
        self.prompts = PromptBuilder(
            tokenizer,
            self.vocabulary,
            adapter,
            self.media,
            config.default_chat_template_kwargs,
            # An OCR model knows only a picture and a few fixed prompts.
            page_text=not (model.pooling or self.page_facts.get("page_format")),
        )
        self._performer: Any  # it takes the kinds of `Ask` that the model's task allows
        if model.pooling:
            prompts = PoolingPrompts(model, tokenizer, self.vocabulary, self.prompts)
            self._performer = Pooler(model.pooling, prompts, backend)
        elif speech := model.load_speech_format():
            spoken = SpeechPrompts(speech, tokenizer)
            self._performer = Transcriber(spoken, self.vocabulary, self.media, backend)
        else:
            end_tokens = model.stop_token_ids(tokenizer)
            rules = SamplingRules(self.vocabulary, end_tokens, model.generation_defaults)
            self._performer = TextGenerator(self.prompts, self.vocabulary, rules, backend)

    def _begin(
        self, config: FrontendConfig, backend: Backend, facts: ModelFacts, digest: str
    ) -> None:
        self.config = config
        self.name = config.served_model_name
        self.backend = backend
        self.created = int(time.time())
        self.identity = ""  # of its weights, as its workers tell it
        self.numerics = ""  # as in `ModelState`
        self.is_awaited = False  # likewise
        self.settings: dict[str, Any] = {}  # that are not at their defaults
        self._digest = digest
        self.facts = facts
        self.task = facts.task
        self.activity = Activity()
        self.adapters: dict[str, Adapter] = {}
        self.page_facts: dict[str, Any] = {}  # what a client needs to have pages read

    async def start(self, run: Run, ask: Ask) -> Events:
        """A refusal comes from here, or before the first of the events."""
        return await self._performer.start(run, ask)

    def open_adapter(self, name: str, config: bytes, weights: bytes) -> Adapter:
        """Slow. Raises `StartupError`."""
        return open_adapter(name, config, weights, self._adaptable_layers())

    def fingerprint(self, adapter: Adapter | None) -> str:
        """Changes with whatever changes its answers, and with nothing else."""
        return digest_of(self._digest, self.task, self.numerics, adapter and adapter.data.key.hex())

    @property
    def max_tokens(self) -> int:
        is_pooler = isinstance(self._performer, Pooler)
        return self._performer.max_tokens if is_pooler else self.backend.max_seq_len

    @property
    def counting_limit(self) -> int:
        """Clients count tokens to learn whether a text fits, so it need not."""
        return max(2 * self.backend.max_seq_len, _LEAST_COUNTED_TOKENS)
