//! The operations that are timed. Their names are the span names of traces, and never change.

macro_rules! operations {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op { $($variant,)* }

        impl Op {
            pub const ALL: &[Op] = &[$(Op::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Op::$variant => $name,)* }
            }
        }
    };
}

operations! {
    Lookup = "fs:lookup",
    Stat = "fs:stat",
    Readlink = "fs:readlink",
    Statfs = "fs:statfs",
    Open = "fs:open",
    Read = "fs:read",
    Seek = "fs:seek",
    Release = "fs:release",
    Opendir = "fs:opendir",
    Readdir = "fs:readdir",
    Create = "fs:create",
    Write = "fs:write",
    Flush = "fs:flush",
    Fsync = "fs:fsync",
    Fallocate = "fs:fallocate",
    Copy = "fs:copy",
    Setattr = "fs:setattr",
    Mkdir = "fs:mkdir",
    Mknod = "fs:mknod",
    Symlink = "fs:symlink",
    Link = "fs:link",
    Unlink = "fs:unlink",
    Rmdir = "fs:rmdir",
    Rename = "fs:rename",
    Getxattr = "fs:getxattr",
    Listxattr = "fs:listxattr",
    Setxattr = "fs:setxattr",
    Removexattr = "fs:removexattr",
    Lock = "fs:lock",

    FetchQueue = "fetch:queue",
    FetchLock = "fetch:lock",

    MemoryGet = "cache.memory:get",
    MemoryPut = "cache.memory:put",

    DiskGet = "cache.disk:get",
    DiskGetLock = "cache.disk:get:lock",
    DiskReadIndex = "cache.disk:get:read_index",
    DiskReadData = "cache.disk:get:read_data",
    DiskPut = "cache.disk:put",
    DiskPutLock = "cache.disk:put:lock",
    DiskWriteData = "cache.disk:put:write_data",
    DiskWriteIndex = "cache.disk:put:write_index",

    HttpGet = "cache.http:get",
    HttpGetRequest = "cache.http:get:request",
    HttpGetBody = "cache.http:get:body",
    HttpPut = "cache.http:put",
    HttpPutRequest = "cache.http:put:request",

    SourceStat = "source:stat",
    SourceOpen = "source:open",
    SourceRead = "source:read",
    SourceList = "source:list",
    SourceReadlink = "source:readlink",
    SourceXattr = "source:xattr",
    SourceWrite = "source:write",
    SourceSync = "source:sync",
    SourceChange = "source:change",
    SourceLock = "source:lock",

    ServeGet = "serve:get",
    ServePut = "serve:put",
}
