//! Hints: a job says which files it reads next.
