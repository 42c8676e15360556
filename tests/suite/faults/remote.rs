//! A full or flooded server, and side files that hang.
