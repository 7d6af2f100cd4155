#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: convert.sh [OPTIONS] SOURCE OUT [-- CONVERT_FLAGS]
Converts a Hugging Face model on the TPU's hosts. A finished checkpoint at OUT is kept.
If OUT is gs://BUCKET/PATH, worker 0 converts and uploads. Otherwise OUT is a folder, counted
from the home directory, and every worker makes its own. A gated model needs HF_TOKEN exported.

  --scratch FOLDER  where worker 0 keeps the download and the checkpoint until they are uploaded
                    (default: its boot disk; /dev/shm is its memory)
END
}

scratch=
option() { [[ $1 == --scratch ]] && take scratch "$@"; }

convert_model() {
  local scratch=${1:-$folder} source=$2 out=$3 listing work
  shift 3
  set -a
  # shellcheck source=/dev/null
  source "$folder/convert.env"
  set +a
  rm "$folder/convert.env"

  if [[ $out != gs://* ]]; then
    if [[ -f $out/jaxinfer.json ]]; then
      say "$out is a checkpoint already."
    else
      "$folder/venv/bin/jaxinfer" convert "$source" "$out" "$@"
    fi
    return
  fi

  if listing=$(gcloud storage ls "$out/jaxinfer.json" 2>&1); then
    say "$out is a checkpoint already."
    return
  fi
  [[ $listing == *"matched no objects"* ]] ||
    die "$listing"$'\n'"Create the bucket, and let the TPU's service account read and write it."
  # Named after the job, so that a second try finds the first one's work and no other's.
  work=$scratch/convert-$(printf '%s\n' "$source" "$out" "$@" | sha256sum | cut -c 1-16)
  mkdir -p "$work"
  [[ -f $work/checkpoint/jaxinfer.json ]] ||
    "$folder/venv/bin/jaxinfer" convert "$source" "$work/checkpoint" \
      --download-dir "$work/downloads" "$@"
  # The manifest marks a finished checkpoint, so it goes last.
  gcloud storage rsync --recursive --checksums-only '--exclude=^jaxinfer\.json$' \
    "$work/checkpoint" "$out"
  gcloud storage cp "$work/checkpoint/jaxinfer.json" "$out/jaxinfer.json"
  rm -r "$work"
}

parse 'SOURCE OUT --' "$@"
out=${operands[1]%/}
if [[ $out == gs:/* ]]; then
  [[ $out == gs://?*/?* ]] || die "OUT needs a bucket and a path in it: gs://BUCKET/PATH."
  worker=0
else
  [[ ! $scratch ]] || die "--scratch is only for a gs:// OUT. Put OUT itself where there is room."
  worker=all
fi
write_secrets "$temporary/convert.env" HF_TOKEN
need_ready_tpu
on_worker "$worker" check_installed
send "$worker" "$temporary/convert.env"
on_worker "$worker" convert_model "$scratch" "${operands[0]}" "$out" "${forwarded[@]}" ||
  die "The conversion failed, as shown above. Mend that and run convert.sh again."
