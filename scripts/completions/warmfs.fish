# Installed by the Debian package. Asking the binary keeps the completions in step with it.
warmfs completions fish | source
