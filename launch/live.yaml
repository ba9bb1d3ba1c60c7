# A server to talk to about what the camera sees. See docs/live.md.
models:
  - model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  - model: openai/whisper-base
  - model: piper:en_US-ljspeech-medium
