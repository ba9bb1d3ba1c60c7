#!/usr/bin/env bash
# Serves a model from one worker that does every stage.
# Variables: docs/configuration.md. Arguments go on to `dynamo-mm serve`.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/common.sh"

pass --extra-engine-args "${AGG_ENGINE_ARGS:-${configs:+$configs/agg.yaml}}"
serve "$@"
