#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u32, warmfs::fuzzing::Damage)| warmfs::fuzzing::checksums(input));
