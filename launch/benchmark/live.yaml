# As ../live.yaml, but with caches so small that they are full after twenty minutes of a session.
mm-processor-cache-gb: 0.1
models:
  - model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    kv-cache-memory-bytes: 200000000
    embedding-cache-gb: 0.02
  - model: openai/whisper-base
    kv-cache-memory-bytes: 200000000
    embedding-cache-gb: 0.02
  - model: piper:en_US-ljspeech-medium
