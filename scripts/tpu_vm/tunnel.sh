#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: tunnel.sh [OPTIONS]
Forwards a port of this machine to the server on worker 0, over SSH, until Ctrl-C.

  --port PORT        the server's port (default: 8000)
  --local-port PORT  the port here (default: the same)
END
}

port=8000 local_port=
option() {
  case $1 in
    --port) take port "$@" ;;
    --local-port) take local_port "$@" ;;
    *) return 1 ;;
  esac
}

parse '' "$@"
local_port=${local_port:-$port}
need_port --port "$port"
need_port --local-port "$local_port"
need_ready_tpu
if [[ ! $dry_run ]]; then
  # gcloud would take a busy port for a failed connection, and retry it ten times.
  if (: <>"/dev/tcp/127.0.0.1/$local_port") 2>/dev/null; then
    die "Port $local_port is in use here. If that is an earlier tunnel, use it." \
      "Otherwise choose another --local-port."
  fi
  say "The server will be at http://127.0.0.1:$local_port until Ctrl-C."
fi
tpus tpu-vm ssh "$name" --worker=0 -- -N -L "127.0.0.1:$local_port:127.0.0.1:$port" \
  -o ExitOnForwardFailure=yes -o ServerAliveInterval=30
