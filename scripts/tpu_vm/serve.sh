#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: serve.sh [OPTIONS] MODEL [-- SERVE_FLAGS]
Runs `jaxinfer serve MODEL SERVE_FLAGS` under systemd on every worker, and waits until it is ready.
A running server restarts only if the command, the secrets or the installed commit changed.
Export JAXINFER_API_KEY to require a key, and HF_TOKEN for a gated model.

  --compile-cache PATH  a folder or gs:// path for compiled programs, to start faster next time
  --wait SECONDS        how long to wait for /health (default: 3600; 0 does not wait)
END
}

cache='' wait=3600
option() {
  case $1 in
    --compile-cache) take cache "$@" ;;
    --wait) take wait "$@" ;;
    *) return 1 ;;
  esac
}

# forwarded_value FLAG DEFAULT: what jaxinfer will take for one of its flags.
forwarded_value() {
  local value=$2 previous='' word flag
  for word in "${forwarded[@]}"; do
    flag=${word%%=*}
    [[ $previous != "$1" ]] || value=$word
    [[ $word != *=* || ${flag//_/-} != "$1" ]] || value=${word#*=}
    previous=${word//_/-}
  done
  printf '%s\n' "$value"
}

# Writes the next configuration beside the one in use, and prints "restart" unless that is running.
stage_service() {
  local address=$1 stop_seconds=$2 cache=$3 file
  shift 3
  cd "$folder"
  echo "$address" >address.next
  {
    echo "# Commit $(<revision)"
    [[ ! $cache ]] || printf 'export JAX_COMPILATION_CACHE_DIR=%q\n' "$cache"
    printf '%q ' exec "$folder/venv/bin/jaxinfer" serve "$@"
    echo
  } >start.next
  # Restart=always: when one host of a slice reboots, the others exit with 0 and must return too.
  printf '%s\n' \
    '[Unit]' \
    'Description=jaxinfer' \
    'Wants=network-online.target' \
    'After=network-online.target' \
    'StartLimitIntervalSec=0' \
    '[Service]' \
    "User=$(id -un)" \
    "WorkingDirectory=$HOME" \
    "EnvironmentFile=$folder/serve.env" \
    "ExecStart=/bin/bash $folder/start" \
    'SyslogIdentifier=jaxinfer' \
    'Restart=always' \
    'RestartSec=10' \
    'KillMode=mixed' \
    "TimeoutStopSec=$stop_seconds" \
    'LimitMEMLOCK=infinity' \
    'LimitNOFILE=1048576' \
    '[Install]' \
    'WantedBy=multi-user.target' >jaxinfer.service.next
  for file in address start serve.env jaxinfer.service; do
    cmp -s "$file" "$file.next" || echo restart
  done
  systemctl is-active --quiet jaxinfer || echo restart
}

start_service() {
  local file
  cd "$folder"
  sudo install -m 644 jaxinfer.service.next /etc/systemd/system/jaxinfer.service
  sudo systemctl daemon-reload
  for file in address start serve.env jaxinfer.service; do cp -p "$file.next" "$file"; done
  sudo systemctl enable --now jaxinfer
}

wait_for_health() {
  local restarts problem
  restarts=$(systemctl show --property=NRestarts --value jaxinfer)
  until curl --fail --silent --globoff --max-time 5 --output /dev/null \
    "http://$(<"$folder/address")/health"; do
    if (($(systemctl show --property=NRestarts --value jaxinfer) > restarts)); then
      problem="The server exited, and systemd keeps retrying. Mend the cause, or run stop.sh."
    elif ((SECONDS >= $1)); then
      problem="The server is not ready after $1 s. Watch it with: logs.sh --follow"
    else
      sleep 5
      continue
    fi
    sudo journalctl --unit=jaxinfer --no-pager --lines=40 >&2
    die "$problem"
  done
}

parse 'MODEL --' "$@"
need_number --wait "$wait"
for word in "${forwarded[@]}"; do
  flag=${word%%=*}
  case ${flag//_/-} in
    --ssl-* | --uds) die "These scripts need plain HTTP on a port. Leave out $flag: tunnel.sh encrypts." ;;
    --config) die "These scripts cannot read the port from a --config file. Give its flags after --." ;;
  esac
done
port=$(forwarded_value --port 8000)
need_port --port "$port"
drain=$(forwarded_value --shutdown-timeout 25)
need_number --shutdown-timeout "${drain%.*}"
host=$(forwarded_value --host 127.0.0.1)
case $host in
  0.0.0.0) host=127.0.0.1 ;;
  ::) host='[::1]' ;;
  *:*) host="[$host]" ;;
esac
write_secrets "$temporary/serve.env.next" HF_TOKEN JAXINFER_API_KEY
grep -q ^JAXINFER_API_KEY= "$temporary/serve.env.next" ||
  say "JAXINFER_API_KEY is not set, so the server will ask for no key."

need_ready_tpu
on_worker all check_installed
send all "$temporary/serve.env.next"
verdict=$(on_worker all stage_service "$host:$port" $((${drain%.*} + 35)) "$cache" \
  "${operands[0]}" "${forwarded[@]}")
[[ ! $dry_run ]] || printf '%s\n' "$verdict"
if [[ $dry_run || $verdict == *restart* ]]; then
  # All stop before any starts, or a new process could join what is left of the old slice.
  on_worker all stop_service
  on_worker all start_service
else
  say "The server is running with these settings already."
fi
((wait > 0)) || exit 0
say "Waiting for the server. logs.sh --follow shows its progress."
on_worker 0 wait_for_health "$wait"
[[ $dry_run ]] || say "Ready. Reach it with: tunnel.sh --port $port"
