# From the repository's root:  docker build -f deploy/trtllm/Dockerfile -t dynamo-mm-trtllm .
#
# TensorRT-LLM pins a torch and a transformers that are older than ours, so the image has two
# environments on one interpreter. `dynamo-mm` runs Ray and the frontend in ours. `trtllm-python`
# runs the workers in the base image's.
FROM nvcr.io/nvidia/tensorrt-llm/release:1.2.1

# These stand in for the fonts that a PDF does not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core fonts-noto-cjk fonts-noto-core \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /opt/source/
COPY workers /opt/source/workers
COPY router /opt/source/router
COPY dynamo_mm /opt/source/dynamo_mm

# The base image's constraints would hold our environment to its own torch.
RUN pip install --no-cache-dir virtualenv \
    && python3 -m virtualenv /opt/dynamo-mm \
    && PIP_CONSTRAINT=/dev/null /opt/dynamo-mm/bin/pip install --no-cache-dir \
        '/opt/source[convert,plots,tracing]'

# Every process of a cluster needs the same Ray, and workers read the frontend's grammars.
RUN /opt/dynamo-mm/bin/pip freeze | grep -E '^(ray|msgpack|llguidance)==' > /tmp/shared.txt \
    && PIP_CONSTRAINT=/dev/null pip install --no-cache-dir -r /tmp/shared.txt \
    && pip install --no-cache-dir --no-deps /opt/source

# The base image's library path leads to its own torch, which only the workers may load.
RUN printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec %s "$@"\n' \
        "$LD_LIBRARY_PATH" "$(command -v python3)" > /usr/local/bin/trtllm-python \
    && printf '#!/bin/sh\nexec env -u LD_LIBRARY_PATH /opt/dynamo-mm/bin/dynamo-mm "$@"\n' \
        > /usr/local/bin/dynamo-mm \
    && chmod +x /usr/local/bin/trtllm-python /usr/local/bin/dynamo-mm

COPY engine_configs/trtllm /opt/engine_configs
WORKDIR /opt/engine_configs
