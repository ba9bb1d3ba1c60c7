#!/usr/bin/env bash
# Llama 4 with prefill and decode on separate hosts of eight GPUs each. Run it on three hosts:
#
#   HEAD=10.0.0.1 multinode.sh head       # the frontend; it needs no GPU
#   HEAD=10.0.0.1 multinode.sh prefill
#   HEAD=10.0.0.1 multinode.sh decode
#
# All need the same RAY_AUTH_TOKEN, and the model in MODEL_DIR. Further arguments go to
# `dynamo-mm serve` on the head, and to `dynamo-mm join` elsewhere.
set -euo pipefail

role=${1:-}
: "${HEAD:?set it to the address of the head on the private network}"
: "${RAY_AUTH_TOKEN:?set it to one secret on every host}"
: "${MODEL_DIR:?set it to the folder of the model}"
configs=${ENGINE_CONFIGS:-llama4}

run=(docker run --rm --network host --ipc host --ulimit memlock=-1 --stop-timeout 90
  --env RAY_AUTH_TOKEN --env DYNAMO_MM_API_KEY --volume "$MODEL_DIR:/model:ro")
image=${IMAGE:-dynamo-mm-trtllm}

case $role in
  head)
    exec "${run[@]}" "$image" dynamo-mm head --node-ip "$HEAD" --cpus 0 --gpus 0 -- \
      dynamo-mm serve --ray-address "$HEAD:6379" --host "$HEAD" \
      --model /model --served-model-name "$(basename "$MODEL_DIR")" \
      --engine trtllm --runtime-env '{"py_executable": "trtllm-python"}' \
      --prefill 1 --prefill-engine-args "$configs/prefill.yaml" --labels prefill:role=prefill \
      --decode 1 --decode-engine-args "$configs/decode.yaml" --labels decode:role=decode \
      "${@:2}"
    ;;
  prefill | decode)
    exec "${run[@]}" --gpus all "$image" dynamo-mm join "$HEAD" --labels "role=$role" "${@:2}"
    ;;
  *)
    echo "usage: $0 head|prefill|decode [FLAG...]" >&2
    exit 2
    ;;
esac
