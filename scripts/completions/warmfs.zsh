#compdef warmfs
# Installed by the Debian package. Asking the binary keeps the completions in step with it.
eval "$(warmfs completions zsh)"
_warmfs "$@"
