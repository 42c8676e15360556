# shellcheck shell=bash
# Installed by the Debian package. Asking the binary keeps the completions in step with it.
eval "$(warmfs completions bash)"
