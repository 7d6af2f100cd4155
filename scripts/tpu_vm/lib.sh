# shellcheck shell=bash
# Shared by the scripts beside it. Each defines `usage`, and `option` if it has options of its own.

set -eo pipefail # no -u: macOS's bash 3.2 takes an empty array for an unset one

STATE_FOLDER=.jaxinfer-vm # in each worker's home
name=${JAXINFER_TPU:-jaxinfer}
zone=${JAXINFER_ZONE:-}
project=${JAXINFER_PROJECT:-}
dry_run=
operands=()
forwarded=()

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

# Called with the remaining arguments; sets `taken` to 2, through `take`, if it uses a value.
option() { return 1; }

# take VARIABLE OPTION VALUE
take() {
  [[ -n $3 && $3 != --* ]] || die "$2 needs a value. See --help."
  printf -v "$1" %s "$3"
  taken=2
}

# parse "OPERAND NAMES [--]" ARGUMENTS...: fills `operands`, and `forwarded` from after `--`.
parse() {
  local shape=$1 wanted taken
  shift
  while (($#)); do
    [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
    taken=1
    case $1 in
      -h | --help) show_help ;;
      --name) take name "$@" ;;
      --zone) take zone "$@" ;;
      --project) take project "$@" ;;
      --dry-run) dry_run=1 ;;
      --)
        [[ $shape == *-- ]] || die "This script takes nothing after --. See --help."
        forwarded=("${@:2}")
        break
        ;;
      -*) option "$@" || die "Unknown option $1. See --help." ;;
      *) operands+=("$1") ;;
    esac
    shift "$taken"
  done
  read -ra wanted <<<"${shape%--}"
  ((${#operands[@]} == ${#wanted[@]})) || die "Expected ${wanted[*]:-only options}. See --help."
  [[ $name =~ ^[a-z]([-a-z0-9]*[a-z0-9])?$ ]] ||
    die "'$name' cannot name a TPU. Use lower-case letters, digits and hyphens, a letter first."
  [[ $zone ]] || die "No zone is chosen. Pass --zone or export JAXINFER_ZONE."
  refuse_secret_flags
  command -v gcloud >/dev/null ||
    die "gcloud is not on PATH. Install the Google Cloud CLI, then run: gcloud auth login"
  where=("--zone=$zone" ${project:+"--project=$project"})
  temporary=$(mktemp -d)
  trap 'rm -rf "$temporary"' EXIT
}

show_help() {
  usage
  cat <<'END'

Every script takes:
  --name NAME        the TPU (default: $JAXINFER_TPU, or jaxinfer)
  --zone ZONE        its zone (default: $JAXINFER_ZONE)
  --project PROJECT  its project (default: $JAXINFER_PROJECT, or gcloud's)
  --dry-run          print the commands, and change nothing
END
  exit 0
}

refuse_secret_flags() {
  local word
  for word in "${forwarded[@]}"; do
    case ${word%%=*} in
      --api[-_]key) die "--api-key would show in process lists. Export JAXINFER_API_KEY instead." ;;
      --hf[-_]token) die "--hf-token would show in process lists. Export HF_TOKEN instead." ;;
    esac
  done
}

# need_number OPTION VALUE
need_number() {
  [[ $2 =~ ^(0|[1-9][0-9]*)$ ]] || die "$1 takes a whole number, not '$2'."
}

need_port() {
  need_number "$@"
  (($2 >= 1 && $2 <= 65535)) || die "$1 takes a port from 1 to 65535, not $2."
}

# The words as one line that any POSIX shell reads back unchanged.
quote() {
  local word line='' apostrophe="'\\''"
  for word; do
    [[ $word =~ ^[-A-Za-z0-9_./:=,@]+$ ]] || word="'${word//\'/$apostrophe}'"
    line+=" $word"
  done
  printf '%s\n' "${line# }"
}

# tpus GROUP VERB ARGUMENTS...: every call that may change something goes through here.
tpus() {
  local call=(gcloud compute tpus "$1" "$2" "${where[@]}" "${@:3}")
  if [[ $dry_run ]]; then quote "${call[@]}"; else "${call[@]}"; fi
}

# describe GROUP FIELDS: prints nothing if the resource does not exist.
describe() {
  gcloud compute tpus "$1" describe "${where[@]}" "$name" "--format=value($2)" \
    2>"$temporary/error" && return
  grep -q NOT_FOUND "$temporary/error" && return
  cat "$temporary/error" >&2
  die "gcloud cannot look up $name in $zone. Check the zone, the project and: gcloud auth list"
}

# Sets `state` (empty if there is no such TPU), `accelerator` and `workers`.
look_up_tpu() {
  local fields
  fields=$(describe tpu-vm 'state,acceleratorType,networkEndpoints.len()')
  # shellcheck disable=SC2034 # the scripts read them
  read -r state accelerator workers <<<"$fields"
}

queue_state() { describe queued-resources state.state; }

# A dry run does not ask, so that every step can be previewed before the TPU exists.
need_ready_tpu() {
  [[ ! $dry_run ]] || return 0
  look_up_tpu
  [[ $state ]] || die "There is no TPU $name in $zone. Run create.sh, or check --name and --zone."
  [[ $state == READY ]] ||
    die "$name is $state, not READY. create.sh waits for it or says what to do."
}

# on_worker WORKER FUNCTION ARGUMENTS...: runs a function of this script in the worker's home, with
# `folder` set. Such a function can call only `say` and `die` from here.
on_worker() {
  local program
  program="set -eo pipefail; folder=\$HOME/$STATE_FOLDER
$(declare -f say die "$2")
$2 \"\$@\""
  tpus tpu-vm ssh "$name" "--worker=$1" --ssh-flag=-oServerAliveInterval=30 \
    "--command=$(quote bash -c "$program" "$2" "${@:3}")"
}

# shellcheck disable=SC2154 # on_worker sets `folder`
make_private_folder() { install -d -m 700 "$folder"; }

check_installed() {
  [[ -f $folder/revision ]] || die "jaxinfer is not installed on $HOSTNAME. Run install.sh."
}

stop_service() {
  if [[ -f $folder/jaxinfer.service ]]; then sudo systemctl disable --now jaxinfer; fi
}

# send WORKER FILES...: into the state folder, with their modes.
send() {
  tpus tpu-vm scp "--worker=$1" --scp-flag=-p "${@:2}" "$name:$STATE_FOLDER/" ||
    die "The copy failed. A slice needs gcloud's key in an agent:" \
      "ssh-add ~/.ssh/google_compute_engine"
}

# write_secrets FILE VARIABLES...: those that are set, in a form that both bash and systemd read.
write_secrets() (
  set +x # `bash -x` would print them
  local variable
  install -m 600 /dev/null "$1"
  for variable in "${@:2}"; do
    case ${!variable} in
      '') ;;
      *[\'\\[:cntrl:]]*)
        die "$variable holds an apostrophe, a backslash or a line break. Export it without."
        ;;
      *) printf "%s='%s'\n" "$variable" "${!variable}" >>"$1" ;;
    esac
  done
)
