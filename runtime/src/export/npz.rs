//! NumPy's npz format. It stores one column after another, so rows are spooled until the last has arrived.

use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use npyz::WriterBuilder;
use tempfile::SpooledTempFile;
use zip::ZipWriter;

use super::table_writer::TableColumn;
use crate::error::{Error, Result};
use crate::fs::AtomicFile;

/// A larger spool moves from memory to an unnamed file.
const MAX_MEMORY_BYTES: usize = 64 << 20;
/// A block is ended once it has this many values, so that short appends need no seek each.
const MIN_BLOCK_VALUES: usize = 1 << 20;
/// A longer array needs the zip64 extension, with a margin for its header.
const MAX_ZIP32_VALUES: usize = 1 << 28;

/// Consecutive blocks of rows, each in column-major order.
pub(super) struct NpzSpool {
    file: SpooledTempFile,
    block_row_counts: Vec<usize>,
    /// The block that is not yet in `file`, as the bytes of each column.
    pending_columns: Vec<Vec<u8>>,
}

impl NpzSpool {
    /// `directory` should be the output's, since the system's temporary directory is often held in memory.
    pub fn new(directory: Option<&Path>) -> Self {
        let directory = directory.map_or_else(std::env::temp_dir, Path::to_owned);
        let file = SpooledTempFile::new_in(MAX_MEMORY_BYTES, directory);
        Self { file, block_row_counts: Vec::new(), pending_columns: Vec::new() }
    }

    pub fn append(&mut self, columns: &[TableColumn]) -> io::Result<()> {
        self.pending_columns.resize(columns.len(), Vec::new());
        for (bytes, column) in self.pending_columns.iter_mut().zip(columns) {
            bytes.extend(column.values.iter().flat_map(|value| value.to_ne_bytes()));
        }
        if self.count_pending_rows() * columns.len() >= MIN_BLOCK_VALUES {
            self.end_block()?;
        }
        Ok(())
    }

    fn count_pending_rows(&self) -> usize {
        self.pending_columns.first().map_or(0, |bytes| bytes.len() / size_of::<f64>())
    }

    fn end_block(&mut self) -> io::Result<()> {
        self.block_row_counts.push(self.count_pending_rows());
        for bytes in &mut self.pending_columns {
            self.file.write_all(bytes)?;
            bytes.clear();
        }
        Ok(())
    }

    /// Writes one vector per column to `output`.
    pub fn write_archive(mut self, output: &mut AtomicFile, names: &[String]) -> Result<()> {
        match output.seekable_file() {
            Some(file) => self.write_entries(ZipWriter::new(file), names).map_err(Error::file("write", output.path())),
            None => output.append(|writer| self.write_entries(ZipWriter::new_stream(writer), names)),
        }
    }

    fn write_entries(&mut self, mut archive: ZipWriter<impl Write + Seek>, names: &[String]) -> io::Result<()> {
        self.end_block()?;
        let row_count: usize = self.block_row_counts.iter().sum();
        let options = zip::write::SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored)
            .large_file(row_count >= MAX_ZIP32_VALUES);
        let mut bytes = Vec::new();
        for (column, name) in names.iter().enumerate() {
            archive.start_file(npyz::npz::file_name_from_array_name(name), options)?;
            let writer = BufWriter::with_capacity(1 << 20, &mut archive);
            let array_options = npyz::WriteOptions::<f64>::new().default_dtype().shape(&[row_count as u64]);
            let mut array = array_options.writer(writer).begin_nd()?;
            let mut block_offset = 0;
            for block_row_count in &self.block_row_counts {
                bytes.resize(block_row_count * size_of::<f64>(), 0);
                self.file.seek(SeekFrom::Start(block_offset + (column * bytes.len()) as u64))?;
                self.file.read_exact(&mut bytes)?;
                array.extend(bytes.as_chunks().0.iter().map(|&value| f64::from_ne_bytes(value)))?;
                block_offset += (names.len() * bytes.len()) as u64;
            }
            array.finish()?;
        }
        archive.finish()?;
        Ok(())
    }
}

/// Percent-encodes the characters that would make an entry's name a path, as in `u/2`.
pub(super) fn escape_array_name(name: &str) -> String {
    let escape = |character: char| match character {
        '/' | '\\' | ':' | '%' | '\0' => format!("%{:02X}", character as u8),
        _ => character.to_string(),
    };
    name.chars().map(escape).collect()
}
