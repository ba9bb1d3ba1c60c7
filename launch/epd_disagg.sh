#!/usr/bin/env bash
# Serves a model from an encode worker, a prefill worker and a decode worker.
# Variables: docs/configuration.md. Arguments go on to `dynamo-mm serve`.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/common.sh"

if [[ -n ${ENCODE_ENDPOINT:-} ]]; then
    echo "ENCODE_ENDPOINT has no effect: the router finds the encode workers by itself" >&2
fi
role encode "${ENCODE_ENGINE_ARGS:-}" "${ENCODE_CUDA_VISIBLE_DEVICES:-}"
prefill_and_decode
serve "$@"
