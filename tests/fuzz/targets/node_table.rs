#![no_main]

libfuzzer_sys::fuzz_target!(|input: (Vec<warmfs::fuzzing::StoredNode>, warmfs::fuzzing::Damage)| {
    warmfs::fuzzing::node_table(input)
});
