//! Lookahead, with real PyTorch.
