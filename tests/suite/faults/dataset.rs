//! What must hold on an immutable mount, whatever its source does.
