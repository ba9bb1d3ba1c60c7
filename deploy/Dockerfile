# From the repository's root:  docker build -f deploy/Dockerfile -t dynamo-mm .
#
# One image serves CPUs and NVIDIA GPUs: torch's wheels bring the CUDA libraries. For a small one
# without them, add --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
FROM python:3.11-slim-bookworm

# The install builds the CPU kernels, and Triton needs a C compiler whenever it runs.
# The fonts stand in for those that a PDF does not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ fonts-dejavu-core fonts-noto-cjk fonts-noto-core \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /opt/source/
COPY workers /opt/source/workers
COPY router /opt/source/router
COPY dynamo_mm /opt/source/dynamo_mm

ARG TORCH_INDEX=
RUN [ -z "$TORCH_INDEX" ] || pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" torch

# pip goes on where the kernels fail to build, so they are imported as a check.
RUN pip install --no-cache-dir '/opt/source[convert,plots,tracing]' \
    && python -c "import torch, dynamo_mm.kernels.cpu._native"

COPY engine_configs/multimodal /opt/engine_configs

RUN useradd --uid 1000 --create-home dynamo && install --directory --owner 1000 /models
USER 1000
WORKDIR /home/dynamo
ENV HF_HOME=/models
EXPOSE 8000
ENTRYPOINT ["dynamo-mm"]
# With no model it would offer all that /models holds, to anyone.
CMD ["serve", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "--host", "0.0.0.0"]
