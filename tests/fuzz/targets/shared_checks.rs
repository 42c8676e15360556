#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| warmfs::fuzzing::shared_checks(input));
