#!/usr/bin/env bash
# shellcheck source-path=SCRIPTDIR
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

usage() {
  cat <<'END'
Usage: install.sh [OPTIONS]
Installs this checkout's last commit on every worker, with a Python of its own.
A worker that has the commit is left alone. To put a new commit to use, run serve.sh again.
END
}

install_revision() {
  cd "$folder"
  if [[ -f revision && $(<revision) == "$1" ]]; then
    rm source.tar.gz
    say "$HOSTNAME has this commit already."
    return
  fi
  rm -rf revision source
  mkdir source
  tar -xzf source.tar.gz -C source
  rm source.tar.gz
  # The image's Python is too old for the TPU kernels, and uv can fetch a newer one.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --upgrade --target tools uv
  [[ -x venv/bin/python ]] || tools/bin/uv venv --quiet --python 3.12 venv
  tools/bin/uv pip install --quiet --python venv/bin/python --reinstall-package jaxinfer \
    './source[tpu]'
  venv/bin/jaxinfer --version
  echo "$1" >revision
}

parse '' "$@"
checkout=$(dirname "${BASH_SOURCE[0]}")/../..
revision=$(git -C "$checkout" rev-parse HEAD) ||
  die "These scripts are not in a git checkout. Clone jaxinfer and run them from there."
git -C "$checkout" diff --quiet HEAD || say "Uncommitted changes are left out."
need_ready_tpu
git -C "$checkout" archive --output="$temporary/source.tar.gz" HEAD

on_worker all make_private_folder ||
  die "SSH failed. Check that the network admits port 22, and on a slice run:" \
    "ssh-add ~/.ssh/google_compute_engine"
send all "$temporary/source.tar.gz"
on_worker all install_revision "$revision" ||
  die "The installation failed, as shown above. Check that the workers can reach the internet," \
    "then run install.sh again."
