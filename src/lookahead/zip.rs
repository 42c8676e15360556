//! Writes a few small files as an uncompressed zip archive, which Python can import from.

/// Version 2.0, no flags, no compression, and midnight on 1 January 1980.
const FIXED_FIELDS: [u8; 10] = [20, 0, 0, 0, 0, 0, 0, 0, 0x21, 0];

pub fn archive<'a>(files: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut directory = Vec::new();
    let mut count = 0u16;
    for (name, content) in files {
        let description = describe(name, content);
        directory.extend(b"PK\x01\x02\x14\x00");
        directory.extend(&description);
        // No comment, the first disk, no attributes.
        directory.extend([0; 10]);
        directory.extend((archive.len() as u32).to_le_bytes());
        directory.extend(name.as_bytes());

        archive.extend(b"PK\x03\x04");
        archive.extend(&description);
        archive.extend(name.as_bytes());
        archive.extend(content.as_bytes());
        count += 1;
    }
    let directory_offset = archive.len() as u32;
    archive.extend(&directory);
    archive.extend(b"PK\x05\x06\0\0\0\0");
    archive.extend(count.to_le_bytes().repeat(2));
    archive.extend((directory.len() as u32).to_le_bytes());
    archive.extend(directory_offset.to_le_bytes());
    archive.extend([0; 2]);
    archive
}

/// The fields that a file's own header and its entry in the directory have in common.
fn describe(name: &str, content: &str) -> Vec<u8> {
    let mut checksum = flate2::Crc::new();
    checksum.update(content.as_bytes());
    let mut fields = FIXED_FIELDS.to_vec();
    fields.extend(checksum.sum().to_le_bytes());
    // Stored, and original.
    fields.extend((content.len() as u32).to_le_bytes().repeat(2));
    fields.extend((name.len() as u16).to_le_bytes());
    fields.extend([0; 2]);
    fields
}
