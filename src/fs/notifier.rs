//! The way to the kernel's caches, which exists only once the mount is served.

use std::ffi::OsStr;
use std::sync::{Arc, OnceLock};

use super::{Kernel, NodeId};
use crate::fetch::scheduler::{Lane, Scheduler};

/// Until a kernel is attached, there is nothing that it could have kept.
#[derive(Clone)]
pub struct Notifier {
    kernel: Arc<OnceLock<Box<dyn Kernel>>>,
    scheduler: Scheduler,
}

impl Notifier {
    pub fn new(scheduler: &Scheduler) -> Self {
        Self { kernel: Arc::default(), scheduler: scheduler.clone() }
    }

    pub fn attach(&self, kernel: Box<dyn Kernel>) {
        self.kernel.get_or_init(|| kernel);
    }

    /// For what the kernel may have kept from an earlier worker.
    pub fn wait_until_attached(&self) {
        self.kernel.wait();
    }

    /// For what a handler must not wait for.
    pub fn soon(&self, tell: impl FnOnce(&Self) + Send + 'static) {
        let this = self.clone();
        self.scheduler.run(Lane::Notify, move || tell(&this));
    }

    pub fn forget_name_soon(&self, parent: NodeId, name: &OsStr) {
        let name = name.to_owned();
        self.soon(move |kernel| kernel.forget_name(parent, &name));
    }
}

impl Kernel for Notifier {
    fn expire_attrs(&self, node: NodeId) {
        if let Some(kernel) = self.kernel.get() {
            kernel.expire_attrs(node);
        }
    }

    fn drop_pages(&self, node: NodeId) {
        if let Some(kernel) = self.kernel.get() {
            kernel.drop_pages(node);
        }
    }

    fn forget_name(&self, parent: NodeId, name: &OsStr) {
        if let Some(kernel) = self.kernel.get() {
            kernel.forget_name(parent, name);
        }
    }

    fn expire_name(&self, parent: NodeId, name: &OsStr) {
        if let Some(kernel) = self.kernel.get() {
            kernel.expire_name(parent, name);
        }
    }
}
