#!/usr/bin/env bash
# A real Ollama on the CPU, serving SmolLM2-135M-Instruct as "smollm2" on 127.0.0.1.
# The first use installs both into the cache; it needs what llama-server.sh does.
set -euo pipefail
[[ ${1:-} =~ ^[0-9]+$ ]] || { echo "usage: ${0##*/} PORT" >&2; exit 2; }
here=$(dirname "$(readlink -f "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/repro-servers
prefix=$cache/ollama-0.24.0
weights=$cache/smollm2-135m-instruct-q8_0.gguf
[[ -e $weights ]] || "$here/llama-server.sh" "$1" --version

# Its keys and models stay in the cache, and it calls no outside host.
ollama=(env "HOME=$prefix/home" "$prefix/bin/ollama")
export OLLAMA_HOST=127.0.0.1:$1 OLLAMA_NO_CLOUD=1
export OLLAMA_CONTEXT_LENGTH=${OLLAMA_CONTEXT_LENGTH:-2048}
(
  flock 9
  if [[ ! -e $prefix/.complete ]]; then
    rm -rf "$prefix"
    micromamba create -y -q -r "$cache/mamba" -p "$prefix" -c conda-forge 'ollama=0.24.0=cpu*'
    mkdir -p "$prefix/home"
    printf 'FROM %s\nPARAMETER num_thread 1\n' "$weights" >"$prefix/Modelfile"
    # A model is created through a running server. It gets another port, or it would look ready.
    OLLAMA_HOST=127.0.0.1:$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    "${ollama[@]}" serve 9>&- &
    trap 'kill $!' EXIT
    curl -fsS --retry 20 --retry-connrefused --retry-delay 1 -o /dev/null "http://$OLLAMA_HOST"
    "${ollama[@]}" create smollm2 -f "$prefix/Modelfile"
    touch "$prefix/.complete"
  fi
) 9>"$cache/ollama.lock" >&2

exec "${ollama[@]}" serve
