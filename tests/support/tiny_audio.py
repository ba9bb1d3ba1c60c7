"""Tiny random checkpoints of the audio families. Their encoders' window is 2 seconds."""

import transformers as tf

from tests.support.tiny_models import _text_config, _tokenizer

_ENCODER = {
    "num_mel_bins": 24,
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "max_source_positions": 100,
}


def qwen2_audio(family):
    """A row covers 40 ms. The chat template is the processor's own."""
    tokenizer = _tokenizer(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    config = tf.Qwen2AudioConfig(
        audio_config=_ENCODER,
        text_config=_text_config(tokenizer),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    features = tf.WhisperFeatureExtractor(_ENCODER["num_mel_bins"], chunk_length=2)
    return (
        tf.Qwen2AudioForConditionalGeneration,
        config,
        tf.Qwen2AudioProcessor(features, tokenizer),
    )
