#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: logs.sh [OPTIONS]
Shows the server's log.

  --worker N  a worker's number, or all (default: 0, which serves HTTP)
  --lines N   how many of the last lines (default: 100)
  --follow    keep showing new lines
END
}

worker=0 lines=100 follow=
option() {
  case $1 in
    --worker) take worker "$@" ;;
    --lines) take lines "$@" ;;
    --follow) follow=1 ;;
    *) return 1 ;;
  esac
}

show_log() { sudo journalctl --unit=jaxinfer --no-pager "$@"; }

parse '' "$@"
[[ $worker == all ]] || need_number --worker "$worker"
need_number --lines "$lines"
need_ready_tpu
on_worker "$worker" show_log "--lines=$lines" ${follow:+--follow}
