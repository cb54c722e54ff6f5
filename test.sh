#!/usr/bin/env bash
# Installs what the tests need, builds, and runs them all. Arguments go to the test binaries,
# so `./test.sh error_queue` runs the tests with that in their name.
# PG_BIN names the folder of another PostgreSQL's programs. PG_RECENT_BIN names that of version 17
# or later, for the tests of standbys.
set -euo pipefail

# Installs these Debian packages, or names them and stops.
install() {
  if ! command -v apt-get >/dev/null; then
    echo "Install your system's counterpart of these Debian packages, and run this again: $*" >&2
    exit 1
  fi
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@"
}

# .ci/run borrows the function above.
[ "${BASH_SOURCE[0]}" = "$0" ] || return 0
cd "$(dirname "$0")"

if ! command -v cargo >/dev/null; then
  echo "Install Rust (https://rustup.rs), and run this again." >&2
  exit 1
fi

missing=()
command -v cc >/dev/null || missing+=(build-essential)
if [ -n "${PG_BIN:-}" ]; then
  if [ ! -x "$PG_BIN/initdb" ]; then
    echo "PG_BIN is $PG_BIN, which holds no initdb." >&2
    exit 1
  fi
elif ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
  if command -v initdb >/dev/null; then
    PG_BIN=$(dirname "$(realpath "$(command -v initdb)")")
    export PG_BIN
  else
    missing+=(postgresql)
  fi
fi
command -v prlimit >/dev/null || missing+=(util-linux)
compgen -G '/usr/lib*/faketime/libfaketimeMT.so.1' >/dev/null ||
  compgen -G '/usr/lib/*/faketime/libfaketimeMT.so.1' >/dev/null || missing+=(libfaketime)
[ ${#missing[@]} = 0 ] || install "${missing[@]}"

is_recent() {
  [ -x "$1/initdb" ] && [ "$("$1/initdb" --version | grep -oE '[0-9]+' | head -n 1)" -ge 17 ]
}

# Outside this folder and the home folder, which the user postgres may be unable to read.
recent=/var/tmp/toklat-postgresql-18-$(id -u)
if [ -e "$recent" ] && [ ! -O "$recent" ]; then
  echo "$recent belongs to another user. Remove it, and run this again." >&2
  exit 1
fi
if [ -z "${PG_RECENT_BIN:-}" ]; then
  for programs in "${PG_BIN:-}" /usr/lib/postgresql/*/bin "$recent/bin"; do
    ! is_recent "$programs" || PG_RECENT_BIN=$programs
  done
fi
if [ -z "${PG_RECENT_BIN:-}" ] && command -v micromamba >/dev/null; then
  rm -rf "$recent"
  (umask 022 && micromamba create --yes --quiet --prefix "$recent" \
    --override-channels --channel conda-forge postgresql=18)
  PG_RECENT_BIN=$recent/bin
fi
if ! is_recent "${PG_RECENT_BIN:-}"; then
  echo "The tests of standbys need PostgreSQL 17 or later. Set PG_RECENT_BIN to the folder of its" \
    "initdb, or leave that unset and install micromamba, with which this script fetches 18." >&2
  exit 1
fi
export PG_RECENT_BIN

# The end-to-end tests mostly wait, but each runs several servers and nodes.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-4}
# This builds the binary that those tests run, too.
cargo test --workspace --locked --no-fail-fast -- --include-ignored "$@"
