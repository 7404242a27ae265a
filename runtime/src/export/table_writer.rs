//! Writes a table of numbers as CSV or npz, some rows at a time, in bounded memory.

use std::io::{self, Write};
use std::path::Path;

use super::npz::NpzSpool;
use crate::error::{Error, Result};
use crate::fs::{AtomicFile, extension};

/// Consecutive values of one column.
#[derive(Clone, Debug)]
pub struct TableColumn {
    pub name: String,
    pub values: Vec<f64>,
    /// Whether CSV has the values without a decimal point. In npz every array is `float64`.
    pub is_integer: bool,
}

impl TableColumn {
    pub fn from_reals(name: impl Into<String>, values: Vec<f64>) -> Self {
        Self { name: name.into(), values, is_integer: false }
    }

    pub fn from_integers(name: impl Into<String>, values: impl IntoIterator<Item = usize>) -> Self {
        Self { name: name.into(), values: values.into_iter().map(|value| value as f64).collect(), is_integer: true }
    }
}

/// A table in the format that its extension names: `.npz`, or CSV for `.csv` and for a path with no extension.
///
/// Create it before the work, so that an unwritable path is reported immediately. An existing file is unchanged until
/// [`TableWriter::finish`].
pub struct TableWriter {
    output: AtomicFile,
    /// `None` for CSV, whose rows are written as they arrive.
    spool: Option<NpzSpool>,
    /// Empty before the first [`TableWriter::append`].
    column_names: Vec<String>,
    /// Set after an I/O error, which may have left part of a row.
    has_failed: bool,
}

impl TableWriter {
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let extension = extension(path);
        if !["", "csv", "npz"].contains(&extension.as_str()) {
            return Err(Error::Input(format!("cannot write `{}`: name a table `.csv` or `.npz`", path.display())));
        }
        let output = AtomicFile::new(path)?;
        let spool = (extension == "npz").then(|| NpzSpool::new(output.temporary_path().and_then(Path::parent)));
        Ok(Self { output, spool, column_names: Vec::new(), has_failed: false })
    }

    /// CSV on standard output.
    pub(super) fn to_standard_output() -> Result<Self> {
        Ok(Self { output: AtomicFile::standard_output()?, spool: None, column_names: Vec::new(), has_failed: false })
    }

    pub(super) fn is_archive(&self) -> bool {
        self.spool.is_some()
    }

    /// Adds rows. The columns must have one length, and the same names in every call.
    pub fn append(&mut self, columns: &[TableColumn]) -> Result<()> {
        let needs_header = self.column_names.is_empty();
        if needs_header {
            self.column_names = columns.iter().map(|column| column.name.clone()).collect();
        }
        let has_same_names = columns.iter().map(|column| &column.name).eq(&self.column_names);
        if !has_same_names || columns.iter().any(|column| column.values.len() != columns[0].values.len()) {
            let names = self.column_names.join(", ");
            return Err(Error::Input(format!("the rows of this table need the columns {names}, all of one length")));
        }
        let result = match &mut self.spool {
            Some(spool) => spool.append(columns).map_err(Error::file("write", self.output.path())),
            None => self.output.append(|writer| write_csv_rows(writer, columns, needs_header)),
        };
        self.has_failed |= result.is_err();
        result
    }

    /// Replaces the file by the rows so far. If nothing was appended, an existing file is unchanged.
    pub fn finish(mut self) -> Result<()> {
        if self.has_failed {
            return Err(Error::file("write", self.output.path())(io::Error::other("an earlier write failed")));
        }
        if self.column_names.is_empty() {
            return Ok(());
        }
        if let Some(spool) = self.spool {
            spool.write_archive(&mut self.output, &self.column_names)?;
        }
        self.output.commit()
    }
}

/// Writes at full precision.
pub(super) fn write_csv_rows(writer: &mut dyn Write, columns: &[TableColumn], needs_header: bool) -> io::Result<()> {
    #[derive(serde::Serialize)]
    enum Cell {
        Integer(i64),
        Real(f64),
    }
    let mut table = csv::WriterBuilder::new().has_headers(false).from_writer(writer);
    let mut write_rows = || {
        if needs_header {
            table.write_record(columns.iter().map(|column| &column.name))?;
        }
        let mut cells = Vec::new();
        for row in 0..columns.first().map_or(0, |column| column.values.len()) {
            cells.clear();
            for TableColumn { values, is_integer, .. } in columns {
                cells.push(if *is_integer { Cell::Integer(values[row] as i64) } else { Cell::Real(values[row]) });
            }
            table.serialize(&cells)?;
        }
        Ok(())
    };
    // The conversion that `csv` provides discards the kind of an I/O error.
    write_rows().map_err(|error: csv::Error| match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    })?;
    table.flush()
}
