#![no_main]

libfuzzer_sys::fuzz_target!(|input: (Vec<(u64, u64)>, warmfs::fuzzing::Damage)| warmfs::fuzzing::ledger(input));
