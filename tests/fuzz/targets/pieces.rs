#![no_main]

libfuzzer_sys::fuzz_target!(|input: (u16, warmfs::fuzzing::Damage)| warmfs::fuzzing::pieces(input));
