"""Tiny checkpoints that pool, saved by sentence-transformers and transformers themselves."""

from functools import cache

import pytest
import sentence_transformers as st
import torch
import transformers as tf
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tokenizers.processors import TemplateProcessing

from tests.support.tiny_models import _text_config, _tokenizer, _vision_config

PROMPTS = {"query": "Find: ", "document": "Text: "}
PAIR_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ 'Q' if m.role == 'query' else m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}Fit:"
)


def _with_ends(tokenizer, single, pair=None):
    names = ("<|im_start|>", "<|im_end|>")
    ids = [(name, tokenizer.convert_tokens_to_ids(name)) for name in names]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single, pair, ids)
    return tokenizer


def _random(model_class, config):
    generator = torch.Generator().manual_seed(0)
    model = model_class(config)
    for name, value in sorted(model.named_parameters()):
        noise = torch.randn(value.shape, generator=generator)
        scaled = noise / value[0].numel() ** 0.5 if value.ndim > 1 else 0.1 * noise
        value.data = scaled + (value.ndim == 1 and name.endswith("weight"))
    return model


def _encoder(folder, model_class):
    pair = "<|im_start|> $A <|im_end|> $B:1 <|im_end|>:1"
    tokenizer = _with_ends(_tokenizer(), "<|im_start|> $A <|im_end|>", pair)
    is_bert = model_class.config_class is tf.BertConfig
    names = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.model_max_length = 200
    settings = _text_config(tokenizer, max_position_embeddings=204, type_vocab_size=1 + is_bert)
    config = model_class.config_class(**settings | {"pad_token_id": 1, "num_labels": 1})
    _random(model_class, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _dual(folder, kind):
    single = "<|im_start|> $A <|im_end|>" if kind == "clip" else "$A <|im_end|>"
    tokenizer = _with_ends(_tokenizer(), single)
    text = _text_config(tokenizer, max_position_embeddings=48, hidden_size=32)
    sizes = {"text_config": text, "vision_config": _vision_config()}
    square = {"height": 32, "width": 32}
    if kind == "clip":
        model = _random(tf.CLIPModel, tf.CLIPConfig(**sizes, projection_dim=24))
        images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=square)
    else:
        model, images = (
            _random(tf.SiglipModel, tf.SiglipConfig(**sizes)),
            tf.SiglipImageProcessor(size=square),
        )
    for part in (model, images, tokenizer):
        part.save_pretrained(folder)


def _embedder(folder, source, *more, processing=None, **pooling):
    first = modules.Transformer(str(source), processing_kwargs=processing)
    if processing is None:
        first.modality_config.pop("message", None)
    parts = [first, modules.Pooling(64, **pooling), *more]
    st.SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )


def _reranker(folder, source):
    first = modules.Transformer(
        str(source),
        transformer_task="text-generation",
        processor_kwargs={"chat_template": PAIR_TEMPLATE},
    )
    model = st.CrossEncoder(modules=[first, LogitScore(5, 9)], device="cpu")
    model.save(str(folder), create_model_card=False)


@pytest.fixture(scope="package")
def pooling(checkpoint, tmp_path_factory):
    """A checkpoint's folder, by name."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        torch.manual_seed(0)
        {
            "bare_bert": lambda: _encoder(folder, tf.BertModel),
            "bare_roberta": lambda: _encoder(folder, tf.RobertaModel),
            "bert": lambda: _embedder(
                folder,
                build("bare_bert"),
                modules.Dense(64, 24),
                modules.Normalize(),
                include_prompt=False,
            ),
            "roberta": lambda: _embedder(folder, build("bare_roberta"), pooling_mode="cls"),
            "qwen3": lambda: _embedder(
                folder, checkpoint("qwen3"), modules.Normalize(), pooling_mode="lasttoken"
            ),
            "mistral": lambda: _embedder(folder, checkpoint("mistral")),
            "qwen3_5_text": lambda: _embedder(
                folder, checkpoint("qwen3_5_text"), pooling_mode="lasttoken"
            ),
            "qwen3_vl": lambda: _embedder(
                folder,
                checkpoint("qwen3_vl"),
                modules.Normalize(),
                pooling_mode="lasttoken",
                processing={"chat_template": {"add_generation_prompt": True}},
            ),
            "bert_scores": lambda: _encoder(folder, tf.BertForSequenceClassification),
            "roberta_scores": lambda: _encoder(folder, tf.XLMRobertaForSequenceClassification),
            "qwen3_scores": lambda: _encoder(folder, tf.Qwen3ForSequenceClassification),
            "qwen3_answers": lambda: _reranker(folder, checkpoint("qwen3")),
            "clip": lambda: _dual(folder, "clip"),
            "siglip": lambda: _dual(folder, "siglip"),
        }[name]()
        return folder

    return build
