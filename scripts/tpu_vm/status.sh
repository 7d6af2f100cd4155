#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: status.sh [OPTIONS]
Shows the TPU's state, each worker's commit and service, and the server's health.
Exits with 0 only if the server is ready.
END
}

show_service() {
  local revision=none
  [[ ! -f $folder/revision ]] || revision=$(<"$folder/revision")
  echo "$HOSTNAME: commit ${revision:0:12}, service $(systemctl is-active jaxinfer)," \
    "$(systemctl show --property=NRestarts --value jaxinfer) restart(s)"
}

show_health() {
  [[ -f $folder/address ]] || die "No server is set up. Run serve.sh."
  curl --fail --silent --globoff --max-time 5 --output /dev/null \
    "http://$(<"$folder/address")/health" ||
    die "The server is not ready: it is stopped, starting or failing. See logs.sh."
  echo "The server is ready on worker 0 at $(<"$folder/address")."
}

parse '' "$@"
if [[ ! $dry_run ]]; then
  queue=$(queue_state)
  [[ ! $queue ]] || echo "Queued request: $queue"
  need_ready_tpu
  echo "$name: $state, $accelerator, $workers worker(s)"
fi
on_worker all show_service
on_worker 0 show_health
