#!/usr/bin/env bash
# Serves a model from a prefill worker and a decode worker.
# Variables: docs/configuration.md. Arguments go on to `dynamo-mm serve`.
set -euo pipefail
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/common.sh"

prefill_and_decode
serve "$@"
