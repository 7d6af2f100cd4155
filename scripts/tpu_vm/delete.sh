#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: delete.sh [OPTIONS]
Deletes the TPU with its boot disks, and its queued request if it has one. Buckets are kept.

  --yes  do not ask first
END
}

yes=
option() { [[ $1 == --yes ]] && yes=1; }

parse '' "$@"
look_up_tpu
queue=$(queue_state)
if [[ ! $state && ! $queue ]]; then
  say "There is no TPU $name in $zone, so nothing to delete."
  exit 0
fi
if [[ ! $yes && ! $dry_run ]]; then
  read -rp "Delete $name in $zone, and all that is on its disks? [y/N] " answer || true
  [[ $answer == [yY] || $answer == yes ]] || die "Nothing was deleted. Answer y, or pass --yes."
fi
if [[ $queue ]]; then
  tpus queued-resources delete "$name" --force --quiet ||
    die "$name is not deleted and may still be billed. Its request is $queue; try again soon."
else
  tpus tpu-vm delete "$name" --quiet ||
    die "$name is not deleted and may still be billed. It is $state; try again soon."
fi
