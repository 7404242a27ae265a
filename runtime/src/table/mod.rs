//! Reads tables from delimited text, NumPy's npz and MATLAB 5 files.

mod arrays;
mod cells;
mod columns;
mod format;
mod header;
mod matlab;
mod npz;
mod text;

use std::path::Path;

pub(crate) use columns::{Alias, Aliases, ColumnSelection};
use columns::{Request, Resolution, format_map_flags};
use raphson_dsl::Point;

use crate::error::{Error, Result};
use crate::fs::{extension, read_bytes, read_text};

/// The limit on a file's size, and on the size of the table that it expands to.
const MAX_FILE_BYTES: usize = 1 << 30;

/// Fails if a table of `cell_count` numbers is too large. The count is a float because it may overflow `usize`.
fn check_cell_count(cell_count: f64) -> Result<(), String> {
    if cell_count * size_of::<f64>() as f64 > MAX_FILE_BYTES as f64 {
        return Err(format!("its {cell_count} numbers are past the limit of {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(())
}

/// The requested columns of a file.
#[derive(Default)]
struct Contents {
    resolution: Resolution,
    /// In row-major order, with NaN for an empty cell.
    cells: Vec<f64>,
    /// The line number of each row. Empty for binary formats.
    line_numbers: Vec<usize>,
    /// For each requested name, the machine epsilon of its array's type. Empty for text.
    epsilons: Vec<f64>,
}

/// Numeric columns, indexed in the order in which their names were requested.
pub(crate) struct Table {
    path: String,
    names: Vec<String>,
    contents: Contents,
}

impl Table {
    /// Reads the columns `names`. The extension of `path` selects the format.
    pub fn read(path: &Path, names: &[&str], selection: ColumnSelection, aliases: Aliases) -> Result<Self> {
        let request = Request { names, selection, aliases };
        let read_arrays = |list_arrays: fn(&[u8]) -> Result<Vec<arrays::Array>, String>| {
            let bytes = read_bytes(path, MAX_FILE_BYTES)?;
            let contents = list_arrays(&bytes).and_then(|arrays| arrays::tabulate(&arrays, &request));
            Ok::<_, Error>(contents.map_err(|message| (None, message)))
        };
        let contents = match extension(path).as_str() {
            "npz" => read_arrays(npz::list_arrays)?,
            "mat" => read_arrays(matlab::list_arrays)?,
            "xlsx" | "xls" | "ods" | "npy" => {
                Err((None, "this format is not read; save it as CSV, or with `numpy.savez`".to_owned()))
            }
            _ => text::parse(read_text(path, MAX_FILE_BYTES)?, &request),
        };
        let path = path.display().to_string();
        let contents = contents.map_err(|(line, message)| {
            Error::Input(format!("`{path}`{}: {message}", line.map_or(String::new(), |line| format!(", line {line}"))))
        })?;
        Ok(Self { path, names: names.iter().map(ToString::to_string).collect(), contents })
    }

    pub fn row_count(&self) -> usize {
        self.contents.cells.len() / self.names.len()
    }

    pub fn has_column(&self, column: usize) -> bool {
        self.contents.resolution.indices[column].is_some()
    }

    /// Fails unless the table has one of these columns.
    pub fn require_any_column(&self, columns: std::ops::Range<usize>) -> Result<()> {
        if columns.clone().any(|column| self.has_column(column)) {
            return Ok(());
        }
        let names = self.names[columns.clone()].join("` or `");
        let header = self.contents.resolution.column_names.join(", ");
        Err(Error::Input(format!(
            "`{}` has no column `{names}`; it has {header}{}",
            self.path,
            self.suggest_map_flags(columns)
        )))
    }

    /// A suffix for an error message: `--map` flags that might supply the missing ones of `columns`. May be empty.
    pub fn suggest_map_flags(&self, columns: std::ops::Range<usize>) -> String {
        let missing: Vec<_> = columns.filter(|&k| !self.has_column(k)).map(|k| self.names[k].as_str()).collect();
        format_map_flags(&missing, &self.contents.resolution.unmatched_names)
    }

    /// The relative rounding error of the first `axis_count` columns. It is zero unless they are narrower than `f64`.
    pub fn get_coordinate_epsilon(&self, axis_count: usize) -> f64 {
        self.contents.epsilons.iter().copied().take(axis_count).fold(0.0, f64::max)
    }

    /// NaN if the cell is empty.
    pub fn cell(&self, row: usize, column: usize) -> f64 {
        self.contents.cells[row * self.names.len() + column]
    }

    /// Like [`Table::cell`], but an empty cell is an error.
    pub fn number(&self, row: usize, column: usize) -> Result<f64> {
        let value = self.cell(row, column);
        if value.is_nan() {
            let message = format!("`{}` is empty or NaN; fill it in, or remove the row", self.names[column]);
            return Err(self.row_error(row, &message));
        }
        Ok(value)
    }

    /// The first `axis_count` columns of `row`.
    pub fn point(&self, row: usize, axis_count: usize) -> Result<Point> {
        (0..axis_count).try_fold(Point::default(), |point, axis| {
            Ok(raphson_dsl::with_coordinate(point, axis, self.number(row, axis)?))
        })
    }

    pub fn row_error(&self, row: usize, message: &str) -> Error {
        let location = self
            .contents
            .line_numbers
            .get(row)
            .map_or_else(|| format!("entry {}", row + 1), |line| format!("line {line}"));
        Error::Input(format!("`{}`, {location}: {message}", self.path))
    }
}
