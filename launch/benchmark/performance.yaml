# The tables of docs/performance.md. Run it in the folder that prepare.sh filled.
#
# `needs` comes from the models' shapes. A decoded token reads every weight and the KV, but not a
# separate table of tokens. A prompt's token costs two operations for each weight of the layers,
# and its attention. GOP is for weights that are multiplied in 8-bit integers.

vllm:
  workloads: {decode_1: 3, decode_16: 3, long_prompt: 3, image_1: 3, image_again: 1, interference: 1, perplexity: 1}
  also:
    decode_16: [frontend_us]
    interference: [background_first_token_p50_ms]
  servers:
    vLLM:
      # Without BF16 instructions, float32 is faster, and a token then reads twice as much.
      command: &vllm_command vllm/bin/vllm serve model --host 127.0.0.1 --port $PORT --dtype bfloat16 --max-model-len 8192 --skip-mm-profiling
      env: &vllm_env
        VLLM_NO_USAGE_STATS: 1
        DO_NOT_TRACK: 1
        HF_HUB_OFFLINE: 1
        VLLM_HOST_IP: 127.0.0.1
        GLOO_SOCKET_IFNAME: lo
        VLLM_CPU_KVCACHE_SPACE: 2
        VLLM_CPU_OMP_THREADS_BIND: 0-1
      needs: {decode_1: [0.273, GB], decode_16: [0.48, GFLOP], long_prompt: [566, GFLOP], image_1: [233, GFLOP]}
    Ours:
      command: dynamo-mm serve model --port $PORT --no-drafts
      # With BF16 instructions a weight takes 12 bits. Without them, a token reads what vLLM's does.
      needs: {decode_1: [0.209, GB], decode_16: [0.48, GFLOP], long_prompt: [566, GFLOP], image_1: [233, GFLOP]}
    Ours in int8:
      command: dynamo-mm serve model --port $PORT --no-drafts --quantization int8
      only: [decode_1, long_prompt, image_1, perplexity]
      needs: {decode_1: [0.140, GB], long_prompt: [566, GOP], image_1: [233, GOP]}
    Ours in int4:
      command: dynamo-mm serve model --port $PORT --no-drafts --quantization int4
      only: [decode_1, perplexity]
      needs: {decode_1: [0.124, GB]}
    Ours with 8-bit KV:
      command: dynamo-mm serve model --port $PORT --no-drafts --kv-cache-dtype int8
      only: [decode_16, long_prompt, perplexity]

avx2:
  workloads: {long_prompt: 2, image_1: 3}
  servers:
    In floats:
      command: dynamo-mm serve model --port $PORT --no-drafts
      env: &avx2 {DYNAMO_MM_INSTRUCTION_SET: AVX2}
    In int8:
      command: dynamo-mm serve model --port $PORT --no-drafts --quantization int8
      env: *avx2

q4_k_m:
  # The restart comes first, so that memory too is that of a second start.
  workloads: {restart: 1, decode_1: 1, prefill: 1}
  also:
    prefill: [memory_gb]
  servers:
    llama.cpp:
      command: llama.cpp/build/bin/llama-server -m SmolLM2-1.7B-Q4_K_M.gguf --port $PORT -t 2 -np 1 -c 4096 --cache-ram 0 --offline
      needs: &q4 {decode_1: [1.09, GB], prefill: [3.27, GOP]}
    Ours:
      command: dynamo-mm serve SmolLM2-1.7B-Q4_K_M.gguf --port $PORT --no-drafts
      needs: *q4
    Ollama:
      command: ollama serve
      env: &ollama {OLLAMA_HOST: "127.0.0.1:$PORT", OLLAMA_MODELS: ollama-models, OLLAMA_NO_CLOUD: 1}
      model: smollm2:Q4_K_M
      needs: *q4

q8_0:
  workloads: {decode_1: 1, prefill: 1}
  servers:
    llama.cpp:
      command: llama.cpp/build/bin/llama-server -m SmolLM2-1.7B-Q8_0.gguf --port $PORT -t 2 -np 1 -c 4096 --cache-ram 0 --offline
      needs: &q8 {decode_1: [1.86, GB], prefill: [3.27, GOP]}
    Ours:
      command: dynamo-mm serve SmolLM2-1.7B-Q8_0.gguf --port $PORT --no-drafts
      needs: *q8
    Ollama:
      command: ollama serve
      env: *ollama
      model: smollm2:Q8_0
      needs: *q8

embeddings:
  workloads: {embeddings: 5}
  servers:
    ONNX Runtime in int8:
      command: libraries/bin/python $SUITE/peer_server.py onnx minilm $PORT
      needs: {embeddings: [0.97, GOP]}
    Ours in int8:
      command: dynamo-mm serve sentence-transformers/all-MiniLM-L6-v2 --port $PORT --quantization int8
      needs: {embeddings: [0.97, GOP]}
    Ours:
      command: dynamo-mm serve sentence-transformers/all-MiniLM-L6-v2 --port $PORT
      needs: {embeddings: [0.97, GFLOP]}

speech:
  recording: speech.wav
  workloads: {speech: 3}
  also:
    speech: [word_error_percent]
  servers:
    faster-whisper in int8:
      command: libraries/bin/python $SUITE/peer_server.py faster-whisper whisper $PORT
      needs: {speech: [13.8, GOP]}
    # A piece's first reading is the draft of its second, and sees no other piece's sentences.
    Ours in int8:
      command: dynamo-mm serve openai/whisper-small --port $PORT --quantization int8
      needs: {speech: [13.8, GOP]}

drafts:
  workloads: {decode_16: 5, prediction: 1}
  servers:
    Without drafts:
      command: dynamo-mm serve model --port $PORT --no-drafts
    With drafts:
      command: dynamo-mm serve model --port $PORT

split:
  workloads: {interference: 1}
  also:
    interference: [gap_p50_ms, background_first_token_p50_ms, memory_gb]
  servers:
    Aggregated:
      command: dynamo-mm serve model --port $PORT --no-drafts
    P/D:
      command: dynamo-mm serve model --port $PORT --no-drafts --prefill 1 --decode 1

goodput:
  workloads: {goodput: 1}
  also:
    goodput: [first_token_p50_ms, gap_p50_ms]
  servers:
    # Servers are measured in pairs, and the last two are the closest.
    vLLM: {command: *vllm_command, env: *vllm_env}
    E/P/D:
      command: dynamo-mm serve model --port $PORT --no-drafts --encode 1 --prefill 1 --decode 1
    Aggregated:
      command: dynamo-mm serve model --port $PORT --no-drafts
    P/D:
      command: dynamo-mm serve model --port $PORT --no-drafts --prefill 1 --decode 1

replay:
  # Its conversations are made up, unless `trace` names a file. The pool holds 8,700 tokens.
  workloads: {replay: 1}
  also:
    replay: [pool_hit_percent, disk_hit_percent, possible_hit_percent, first_token_mean_ms]
  servers:
    With a small pool:
      command: dynamo-mm serve model --port $PORT --no-drafts --kv-cache-memory-bytes 200000000

faults:
  workloads: {killed: 1, frozen: 1}
  servers:
    Two workers:
      command: dynamo-mm serve model --port $PORT --no-drafts --workers 2

batches:
  # The batch comes first, because a worker holds batches back for a minute after other requests.
  workloads:
    {batch: 1, unbatched_16: 1, unbatched_64: 1, unbatched_256: 1, beside_nothing: 1, beside_batch: 1, beside_images: 1}
  also:
    beside_batch: [lines_per_s, gap_p50_ms]
  servers:
    Ours:
      command: dynamo-mm serve model --port $PORT --no-drafts

large_batch:
  workloads: {lines_5000: 1, lines_50000: 1}
  also:
    lines_5000: [memory_growth_mb]
    lines_50000: [memory_growth_mb]
  servers:
    Ours:
      command: dynamo-mm serve sentence-transformers/all-MiniLM-L6-v2 --port $PORT

live:
  recording: speech.wav
  workloads: {talk: 1, camera: 1, frames: 1, hour: 1}
  also:
    talk: [first_sound_ms]
    hour: [earlier_question_ms, memory_growth_mb]
  servers:
    Ours:
      command: dynamo-mm serve --config $SUITE/live.yaml --port $PORT

image_budget:
  workloads: {photo: 1}
  servers:
    Full tiling:
      command: dynamo-mm serve HuggingFaceTB/SmolVLM2-256M-Video-Instruct --port $PORT
    With the budget:
      command: dynamo-mm serve HuggingFaceTB/SmolVLM2-256M-Video-Instruct --port $PORT --image-budget auto

documents:
  documents: {prose: prose, papers: papers, report: report, hard: hard, scans: scans}
  workloads: {prose: 1, papers: 1, report: 1, hard: 1, scans: 1}
  also:
    hard: [tests_right_percent, formulas_right_percent]
    scans: [tests_right_percent]
  servers:
    pymupdf4llm:
      command: pymupdf4llm/bin/python $SUITE/peer_converter.py pymupdf4llm $PORT
      only: [prose, papers, report, hard]
    # As `convert` starts it.
    Ours:
      command: dynamo-mm serve ibm-granite/granite-docling-258M --port $PORT --token-gap-target-ms 0 --quantization int8
    docling:
      command: docling/bin/python $SUITE/peer_converter.py docling $PORT

storing:
  workloads: {storing: 1}
  also:
    storing: [storing_image_ms]
  servers:
    Ours:
      command: dynamo-mm serve model --port $PORT --no-drafts

after_restart:
  workloads: {document: 1, known_document: 1, photo: 1, known_photo: 1}
  servers:
    Ours:
      command: dynamo-mm serve HuggingFaceTB/SmolVLM2-256M-Video-Instruct --port $PORT --no-drafts

disk:
  # The pool holds 4,000 tokens, a quarter of the conversations. So every page has to be written at once.
  workloads: {conversations: 1, never_again: 3}
  servers:
    Without the disk:
      command: dynamo-mm serve model --port $PORT --no-drafts --kv-cache-memory-bytes 92160000 --disk-cache-gb 0
    With the disk:
      command: dynamo-mm serve model --port $PORT --no-drafts --kv-cache-memory-bytes 92160000
