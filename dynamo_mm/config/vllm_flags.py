"""What vLLM's flags mean here, beyond those that are other names of our settings."""

_ONLY_TENSORS = "a model is divided only by --tensor-parallel-size"
_COPY = "change that in a copy of the model's folder"
_HOSTS = "join hosts with `dynamo-mm head` and `join`, and give --ray-address"
_PROXY = "put a proxy in front of the server for that"
_NO_PLUGINS = "no outside code is loaded"

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
}

# They ask for what is done anyway. True marks one that takes a value.
DONE_ANYWAY = {
    "--async-scheduling": False,
    "--enable-auto-tool-choice": False,
    "--enable-prompt-tokens-details": False,
    "--enable-tower-connector-lora": False,
    "--enable-request-id-headers": False,
    "--enable-log-requests": False,
    "--interleave-mm-strings": False,
    "--skip-mm-profiling": False,
    "--trust-request-mm-kwargs": False,
    "--chat-template-content-format": True,
    "--reasoning-parser": True,
    "--tool-call-parser": True,
}

# They tune parts that are absent here, or that size themselves.
NO_EFFECT = {
    **dict.fromkeys(
        (
            "--allow-credentials",
            "--disable-cascade-attn",
            "--disable-chunked-mm-input",
            "--disable-custom-all-reduce",
            "--disable-fastapi-docs",
            "--disable-hybrid-kv-cache-manager",
            "--disable-log-requests",
            "--disable-log-stats",
            "--disable-mm-preprocessor-cache",
            "--disable-uvicorn-access-log",
            "--enable-expert-parallel",
            "--enable-flashinfer-autotune",
            "--enable-server-load-tracking",
            "--fully-sharded-loras",
            "--trust-remote-code",
            "--use-tqdm-on-load",
        ),
        False,
    ),
    **dict.fromkeys(
        (
            "--api-server-count",
            "--attention-backend",
            "--attention-config",
            "--code-revision",
            "--compilation-config",
            "--config-format",
            "--distributed-executor-backend",
            "--gdn-prefill-backend",
            "--guided-decoding-backend",
            "--kernel-config",
            "--long-prefill-token-threshold",
            "--lora-dtype",
            "--mamba-backend",
            "--mamba-cache-dtype",
            "--mamba-cache-mode",
            "--mamba-ssm-cache-dtype",
            "--max-cpu-loras",
            "--max-cudagraph-capture-size",
            "--max-log-len",
            "--max-logprobs",
            "--max-lora-rank",
            "--max-seq-len-to-capture",
            "--mm-encoder-attn-backend",
            "--mm-encoder-tp-mode",
            "--mm-processor-cache-type",
            "--model-impl",
            "--model-loader-extra-config",
            "--moe-backend",
            "--optimization-level",
            "--performance-mode",
            "--prefix-caching-hash-algo",
            "--reasoning-parser-plugin",
            "--safetensors-load-strategy",
            "--seed",
            "--stream-interval",
            "--structured-outputs-config",
            "--swap-space",
            "--tokenizer-mode",
            "--tool-parser-plugin",
            "--uvicorn-log-level",
        ),
        True,
    ),
}

# By flag: the values that it may have, and what to do about any other.
LIMITED: dict[str, tuple[tuple[str, ...], str]] = {
    "--pipeline-parallel-size": (("1",), _ONLY_TENSORS),
    "--decode-context-parallel-size": (("1",), _ONLY_TENSORS),
    "--prefill-context-parallel-size": (("1",), _ONLY_TENSORS),
    "--nnodes": (("1",), _HOSTS),
    "--load-format": (("auto", "safetensors", "hf", "mistral"), "weights are read as safetensors"),
    "--generation-config": (("auto",), "defaults come from the model's generation_config.json"),
    "--scheduling-policy": (("fcfs", "priority"), "a request's priority is always heeded"),
    "--logprobs-mode": (("raw_logprobs",), "logprobs are the model's own"),
    "--response-role": (("assistant",), "answers have the role assistant"),
    "--pooler-config": ((), "pooling comes from the model's sentence-transformers files"),
    "--cpu-offload-gb": (("0",), "weights stay on the device; try --quantization int8"),
    "--video-pruning-method": (("evs",), "video is pruned by EVS"),
    "--kv-transfer-config": ((), "split a deployment with --prefill N --decode N"),
    "--ec-transfer-config": ((), "start encode workers with --encode N"),
    "--mm-encoder-only": ((), "start encode workers with --encode N"),
    "--hf-token": ((), "set HF_TOKEN"),
    "--download-dir": ((), "set HF_HUB_CACHE"),
    "--num-gpu-blocks-override": ((), "size the KV pool with --kv-cache-memory-bytes"),
    "--default-mm-loras": ((), "a request chooses its adapter by `model`"),
    **dict.fromkeys(("--logits-processors", "--middleware"), ((), _NO_PLUGINS)),
    **dict.fromkeys(("--uds", "--root-path", "--ssl-ca-certs", "--ssl-cert-reqs"), ((), _PROXY)),
    **dict.fromkeys(
        ("--tokenizer", "--hf-overrides", "--rope-scaling", "--override-generation-config"),
        ((), _COPY),
    ),
}

# Values of --quantization that name how a checkpoint is stored, which is read from it.
STORED_FORMATS = ("awq", "gptq", "fp8", "compressed", "modelopt", "marlin", "moe_wna16")

# By flag and value, our --task.
TASKS = {
    "--runner": {"auto": None, "generate": "generate", "pooling": "pool"},
    "--convert": {"auto": None, "none": None, "embed": "embed", "classify": "rerank"},
}

DRAFTS = ("--speculative-config", "--spec-method")
# Keys of the first that tune what sizes itself here.
IDLE_DRAFT_KEYS = ("prompt_lookup_", "disable_", "draft_tensor_parallel_size", "enforce_eager")
