//! What the first worker settles with the kernel. It cannot be taken back, so it binds every later one.

use fuser::InitFlags;
use serde::{Deserialize, Serialize};

use super::kernel::Init;
use crate::fs::Fs;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Negotiated {
    capabilities: u64,
    /// Refusing the first open makes the kernel send no more, so that a warm file costs no request.
    pub gets_opens: bool,
    pub(super) maps_owners: bool,
}

impl Negotiated {
    /// A mount `is_foreign` if someone else chose its options, which may lack `ro` and `default_permissions`.
    pub fn new(fs: &Fs, init: &Init, is_foreign: bool, maps_owners: bool) -> Self {
        let config = fs.config();
        let sees_changes = fs.needs().sees_changes;
        let mut wanted = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_ASYNC_DIO;
        if sees_changes {
            wanted |= InitFlags::FUSE_AUTO_INVAL_DATA | InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS;
            // We act as the caller, so the source itself applies the umask and clears set-id bits.
            wanted |= InitFlags::FUSE_DONT_MASK | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        }
        // Without it the kernel would take an ACL's mask for the group's bits. It also turns the kernel's checks on.
        wanted.set(InitFlags::FUSE_POSIX_ACL, is_foreign || (config.checks_acls() && !maps_owners));
        wanted.set(InitFlags::FUSE_PASSTHROUGH, config.passthrough);
        // Without `ro`, only a refused open keeps a shared mapping from changing the pages that others read.
        let must_see_opens = sees_changes || is_foreign || config.passthrough;
        // An open is where the source is asked whether the caller may have the cached bytes.
        let checks_opens = config.checks_hits() && !config.trust_listings;
        let gets_opens = must_see_opens || checks_opens || crate::trace::enabled();
        Self { capabilities: (wanted & init.capabilities()).bits(), gets_opens, maps_owners }
    }

    pub(super) fn capabilities(&self) -> InitFlags {
        InitFlags::from_bits_retain(self.capabilities)
    }
}
