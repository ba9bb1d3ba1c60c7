# Sourced by the launch scripts. An unset or empty variable leaves the server's default in place.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
configs=$root/engine_configs/multimodal
flags=()
# A shipped file for one role would override the user's own file for all.
if [[ " $* " == *\ --extra[-_]engine[-_]args[\ =]* ]]; then configs=; fi

# pass FLAG VALUE
pass() {
    if [[ -n $2 ]]; then flags+=("$1=$2"); fi
}

# role NAME ENGINE_ARGS CUDA_VISIBLE_DEVICES
role() {
    pass "--$1" 1
    pass "--$1-engine-args" "${2:-${configs:+$configs/$1.yaml}}"
    pass --devices "${3:+$1:$3}"
}

prefill_and_decode() {
    role prefill "${PREFILL_ENGINE_ARGS:-}" "${PREFILL_CUDA_VISIBLE_DEVICES:-}"
    role decode "${DECODE_ENGINE_ARGS:-}" "${DECODE_CUDA_VISIBLE_DEVICES:-}"
    pass --disaggregation-strategy "${DISAGGREGATION_STRATEGY:-}"
}

# The script's own arguments come last, so they override the variables.
serve() {
    pass --model "${MODEL_PATH:-}"
    pass --served-model-name "${SERVED_MODEL_NAME:-}"
    pass --modality "${MODALITY:-}"
    pass --port "${DYN_HTTP_PORT:-}"
    pass --allowed-local-media-path "${ALLOWED_LOCAL_MEDIA_PATH:-}"
    pass --max-file-size-mb "${MAX_FILE_SIZE_MB:-}"
    local program=$root/.venv/bin/dynamo-mm
    if [[ ! -x $program ]] && ! program=$(command -v dynamo-mm); then
        echo "dynamo-mm is not installed: run 'make install' in $root" >&2
        exit 127
    fi
    exec "$program" serve "${flags[@]}" "$@"
}
