# shellcheck shell=bash
# Sourced by the other scripts: goes to the top of the checkout, and finds the tools.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
tools=$(realpath -m target/tools)
# shellcheck disable=SC2034  # for the scripts that source this
built=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH:$tools/bin:/usr/sbin:/sbin

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        command -v sudo >/dev/null || fail "this needs root, and sudo is missing: $*"
        sudo "$@"
    fi
}
