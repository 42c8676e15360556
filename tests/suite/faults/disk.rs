//! A cache disk that hangs.
