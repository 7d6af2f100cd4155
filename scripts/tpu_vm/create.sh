#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: create.sh [OPTIONS] [-- GCLOUD_FLAGS]
Creates a TPU VM or slice and waits until it is ready. One that exists is kept.

  --type TYPE             such as v5e-8 (the default), v5e-16, v6e-4 or v5p-8
  --spot                  cheaper capacity that can be taken away at any time
  --queued                wait in line for capacity instead of failing without it
  --no-wait               return once the request is in the queue
  --runtime-version NAME  the VM image (default: the one for JAX on this generation)
END
}

type=v5e-8 runtime='' spot='' queued='' no_wait=''
option() {
  case $1 in
    --type) take type "$@" ;;
    --runtime-version) take runtime "$@" ;;
    --spot) spot=1 ;;
    --queued) queued=1 ;;
    --no-wait) no_wait=1 ;;
    *) return 1 ;;
  esac
}
parse -- "$@"

type=${type/#v5e-/v5litepod-}
if [[ ! $runtime ]]; then
  case $type in
    v4-*) runtime=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    tpu7x*) die "The Cloud TPU API does not offer $type. Use GKE: see docs/deployment.md." ;;
    *) die "No image is known for $type. Use a v4, v5e, v5p or v6e, or pass --runtime-version." ;;
  esac
fi

look_up_tpu
queue=$(queue_state)
flags=("--accelerator-type=$type" ${spot:+--spot} "${forwarded[@]}")
if [[ $state || $queue ]]; then
  say "$name exists or is requested already."
elif [[ $queued ]]; then
  tpus queued-resources create "$name" "--node-id=$name" "--runtime-version=$runtime" \
    "${flags[@]}" || die "The request was refused. Check that $zone has $type, and your quota."
else
  tpus tpu-vm create "$name" "--version=$runtime" "${flags[@]}" ||
    die "$name was not created. If $zone lacks capacity, pass --queued or choose another zone."
fi
[[ ! $dry_run ]] || exit 0

while true; do
  look_up_tpu
  queue=$(queue_state)
  [[ ! $state || $accelerator == "$type" ]] ||
    die "$name is a $accelerator, not a $type. Choose another --name, or run delete.sh first."
  case $queue in
    FAILED | SUSPENDING | SUSPENDED | DELETING)
      die "The queued request for $name is $queue. Run delete.sh, then create.sh again."
      ;;
  esac
  case $state in
    READY) break ;;
    CREATING | STARTING | RESTARTING | REPAIRING) ;;
    '') [[ $queue ]] || die "$name has disappeared. Run create.sh again." ;;
    STOPPED) die "$name is STOPPED. Run: gcloud compute tpus tpu-vm start $name ${where[*]}" ;;
    *) die "$name is $state. Run delete.sh, then create.sh again." ;;
  esac
  say "$name is ${state:-$queue}. The request stays until delete.sh, even if this script ends."
  [[ ! $no_wait ]] || exit 0
  sleep 30
done
say "$name is ready: a $accelerator with $workers worker(s). It is billed until delete.sh."
