//! `run --lookahead`: puts the Python package where the command's interpreters load it.
