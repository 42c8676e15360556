#![no_main]

libfuzzer_sys::fuzz_target!(|input: (warmfs::fuzzing::Damage, Vec<u8>)| warmfs::fuzzing::entry(input));
