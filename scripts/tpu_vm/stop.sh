#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: stop.sh [OPTIONS]
Lets open requests finish and stops the server on every worker. The TPU is still billed.
END
}

parse '' "$@"
need_ready_tpu
on_worker all stop_service
