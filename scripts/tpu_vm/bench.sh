#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: bench.sh [OPTIONS]
Runs `make gpu-check` on a single-host TPU: correctness, then the server's speed.
It needs the chips, so a running server is stopped and afterwards started again.
END
}

run_benchmark() {
  if ! command -v make >/dev/null; then
    sudo apt-get update -qq
    sudo apt-get install -qq make
  fi
  case $(systemctl is-active jaxinfer) in
    active | activating)
      trap 'sudo systemctl start jaxinfer' EXIT
      sudo systemctl stop jaxinfer
      ;;
  esac
  make -C "$folder/source" gpu-check "PYTHON=$folder/venv/bin/python"
}

parse '' "$@"
need_ready_tpu
((${workers:-1} == 1)) ||
  die "The benchmark runs on one host, and $name has $workers. Create a v5e-8 for it."
on_worker 0 check_installed
on_worker 0 run_benchmark
