//! Machines that start together read the source once.
