//! What must hold on a live mount, whoever else changes or locks its files.
