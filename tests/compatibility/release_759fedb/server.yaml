host: 0.0.0.0
api-keys: keys.yaml
models:
  - model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    served-model-name: vision
    prefill: 1
    decode: 1
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: search
