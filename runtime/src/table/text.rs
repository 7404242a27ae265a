//! Reads the rows of delimited text.

use super::cells::{DecimalMarks, Row, is_comment, is_missing, is_value, parse_number, split_cells};
use super::columns::Request;
use super::format::{Format, TextError, detect_format};
use super::header::{Header, Source};
use super::{Contents, check_cell_count};

/// The limit on the lines of one quoted cell.
const MAX_CELL_LINES: usize = 100;

impl Format {
    fn cell_count(&self) -> usize {
        self.header.as_ref().map_or(2, Header::cell_count)
    }

    /// Fails if the comment `line` is the header of an appended table whose columns differ.
    fn check_comment(&self, line: &str) -> Result<(), String> {
        match self.header.as_ref().zip(Header::parse(line, self.separator)) {
            Some((header, other)) if header.conflicts_with(&other) => {
                Err("this header differs from the first; give all rows the same columns, in the same order".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn is_header_copy(&self, row: &Row, line: &str) -> bool {
        // One cell rules out almost every row, which is much cheaper than parsing it as a header.
        let first_used_cell = self.list_used_indices().next().and_then(|index| row.cells.get(index));
        !first_used_cell.is_some_and(|cell| is_value(cell))
            && self.header.is_some()
            && Header::parse(line, self.separator) == self.header
    }

    /// Joins `line`, which ends inside a quoted cell, with the next of `lines` up to the closing quote.
    fn join_quoted_lines<'a>(&self, line: &str, lines: impl Iterator<Item = &'a str>) -> Result<String, String> {
        let mut joined = line.to_owned();
        for line in lines.take(MAX_CELL_LINES) {
            // Between two stray quotes, whole rows would become one cell.
            let cells: Vec<_> = line.split(self.separator).map(str::trim).filter(|cell| !cell.is_empty()).collect();
            let mut used_indices = self.list_used_indices();
            let has_numbers =
                used_indices.all(|index| cells.get(index).is_some_and(|cell| parse_number(cell).is_some()));
            if has_numbers && cells.len() >= self.cell_count() {
                break;
            }
            joined += &format!(" {line}");
            if split_cells(&joined, self.separator).is_some() {
                return Ok(joined);
            }
        }
        Err("a quote opens a cell and is not closed; close it, or remove it".to_owned())
    }

    /// The indices of the cells that the first group reads.
    fn list_used_indices(&self) -> impl Iterator<Item = usize> {
        self.layout[0].iter().filter_map(|source| match source {
            Some(Source::Cell(index)) => Some(*index),
            _ => None,
        })
    }

    fn describe_cell_count_mismatch(&self, actual_count: usize) -> String {
        let counts = format!("{actual_count} for {}", self.cell_count());
        let subject = if self.header.is_some() { "the header" } else { "the first row" };
        if actual_count <= self.cell_count() {
            format!("this row has fewer cells than {subject}, {counts}; complete it, or correct {subject}")
        } else {
            format!(
                "this row has more cells than {subject}, {counts}; name every column, and if its commas are decimal, \
                 separate cells with `;`"
            )
        }
    }
}

/// What the first cell of each row is.
enum FirstCell {
    Column,
    /// A label that the header does not name.
    RowName,
    /// An unquoted row name, which only consecutive numbering tells from a column. Holds the next number.
    RowNumber(usize),
}

impl FirstCell {
    fn detect(first_row: &Row, format: &Format) -> Self {
        match first_row.find_offset(format.cell_count()).filter(|_| format.may_have_row_names) {
            None | Some(0) => Self::Column,
            Some(_) if first_row.starts_with_label() => Self::RowName,
            Some(_) => Self::RowNumber(usize::from(first_row.cells[0] == "1")),
        }
    }
}

/// Accumulates the rows of a file.
struct RowReader<'a> {
    format: &'a Format,
    names: &'a [&'a str],
    contents: Contents,
    decimal_marks: DecimalMarks,
    /// Decided by the first row under each copy of the header.
    first_cell: Option<FirstCell>,
}

impl RowReader<'_> {
    /// Reads `line`, and any of `next_lines` that a quoted cell spans.
    fn read_line<'a>(
        &mut self,
        line_index: usize,
        line: &str,
        next_lines: impl Iterator<Item = &'a str>,
    ) -> Result<(), String> {
        let format = self.format;
        if is_comment(line, format.separator) {
            return format.check_comment(line);
        }
        let has_open_quote = line.contains('"') && split_cells(line, format.separator).is_none();
        let joined = has_open_quote.then(|| format.join_quoted_lines(line, next_lines)).transpose()?;
        let line = joined.as_deref().unwrap_or(line);
        let Some(row) = Row::parse(line_index, line, format.separator) else { return Ok(()) };
        if format.is_header_copy(&row, line) {
            self.first_cell = None;
            return Ok(());
        }
        let first_cell = self.first_cell.get_or_insert_with(|| FirstCell::detect(&row, format));
        let offset = usize::from(!matches!(first_cell, FirstCell::Column));
        if !row.has_cell_count(offset + format.cell_count()) {
            return Err(format.describe_cell_count_mismatch(row.cells.len()));
        }
        if let FirstCell::RowNumber(number) = first_cell {
            if row.cells[0].parse() != Ok(*number) {
                return Err(format.describe_cell_count_mismatch(row.cells.len()));
            }
            *number += 1;
        }
        for sources in &format.layout {
            for (name, source) in self.names.iter().zip(sources) {
                let value = match *source {
                    Some(Source::Cell(index)) => self.parse_cell(row.cells[offset + index], name, line_index + 1)?,
                    Some(Source::Constant(value)) => value,
                    None => f64::NAN,
                };
                self.contents.cells.push(value);
            }
            self.contents.line_numbers.push(line_index + 1);
        }
        check_cell_count(self.contents.cells.len() as f64)
    }

    fn parse_cell(&mut self, cell: &str, name: &str, line_number: usize) -> Result<f64, String> {
        if is_missing(cell) {
            return Ok(f64::NAN);
        }
        self.decimal_marks.record(cell, line_number);
        let number = parse_number(cell).filter(|number| number.is_finite());
        number.ok_or_else(|| format!("`{cell}` under `{name}` is not a finite number"))
    }
}

pub(super) fn parse(mut text: String, request: &Request) -> Result<Contents, TextError> {
    // A byte-order mark remains where files were concatenated.
    if text.contains('\r') || text.contains('\u{feff}') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "");
    }
    let format = detect_format(&text, request)?;
    let mut reader = RowReader {
        format: &format,
        names: request.names,
        contents: Contents::default(),
        decimal_marks: DecimalMarks::default(),
        first_cell: None,
    };
    let mut lines = text.lines().enumerate().skip(format.first_line_index);
    while let Some((line_index, line)) = lines.next() {
        let next_lines = lines.by_ref().map(|(_, line)| line);
        reader.read_line(line_index, line, next_lines).map_err(|message| (Some(line_index + 1), message))?;
    }
    let RowReader { contents, decimal_marks, first_cell, .. } = reader;
    // A single row is no evidence of a numbering.
    if let (Some(FirstCell::RowNumber(_)), &[line_number]) = (first_cell, &contents.line_numbers[..]) {
        return Err((Some(line_number), format.describe_cell_count_mismatch(format.cell_count() + 1)));
    }
    if let Some((line_number, cell)) = decimal_marks.find_ambiguous_comma() {
        let message = format!("the comma in `{cell}` could mark decimals or thousands; write it with a point");
        return Err((Some(line_number), message));
    }
    if contents.line_numbers.is_empty() {
        return Err((Some(format.first_line_index), "there are no rows under the header".to_owned()));
    }
    Ok(Contents { resolution: format.resolution, ..contents })
}
