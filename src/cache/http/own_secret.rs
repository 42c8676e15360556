//! The user's own secret, which seals a remote that was given neither a token nor a secret.

use std::env;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use ring::rand::{SecureRandom, SystemRandom};
use tempfile::NamedTempFile;

use crate::cache::disk::volume::create_private_directory;
use crate::cache::key::GENERATED_SECRET_PREFIX;

/// `None` for a user without a home directory.
pub fn path() -> Option<PathBuf> {
    // The XDG specification has empty and relative values ignored.
    let configured = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
    let base = configured.or_else(|| Some(env::home_dir()?.join(".config")))?;
    base.is_absolute().then(|| base.join("warmfs/secret"))
}

/// Any number of machines may do this at once, on one home directory. One of them makes it, and says so.
pub fn create_if_missing(path: &Path) -> io::Result<()> {
    if !path.try_exists()? && create(path)? {
        log::info!(
            "made the secret {}, which seals what you send to the remote; \
             every machine and user that is to share those entries needs a copy of it",
            path.display()
        );
    }
    Ok(())
}

/// False if another process was first.
fn create(path: &Path) -> io::Result<bool> {
    let mut random = [0; 32];
    SystemRandom::new().fill(&mut random).map_err(|_| io::Error::other("the system gives no random numbers"))?;
    let secret = format!("{GENERATED_SECRET_PREFIX}{}\n", hex::encode(random));

    // It gets its name only once it is whole and on the server, so nobody reads a part of it.
    let directory = path.parent().ok_or(ErrorKind::InvalidInput)?;
    create_private_directory(directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(secret.as_bytes())?;
    file.as_file().sync_all()?;
    // This never replaces a file. On NFS it is a link, which is atomic on the server.
    match file.into_temp_path().persist_noclobber(path) {
        Ok(()) => Ok(true),
        // NFS says the same of our own link, if it had to send the request twice.
        Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists => Ok(fs::read(path)? == secret.as_bytes()),
        Err(failed) => Err(failed.error),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn racing_creators_all_read_the_secret_of_one() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("config/warmfs/secret");
        let start = Barrier::new(64);
        let race = || {
            start.wait();
            (create(&path).unwrap(), fs::read(&path).unwrap())
        };
        let outcomes: Vec<_> = thread::scope(|scope| {
            let racers: Vec<_> = (0..64).map(|_| scope.spawn(race)).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(outcomes.iter().filter(|(was_first, _)| *was_first).count(), 1);
        assert_eq!(outcomes.iter().map(|(_, secret)| secret).collect::<HashSet<_>>().len(), 1);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
    }
}
