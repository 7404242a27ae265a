//! Splits a line of text into cells, and parses their numbers.

/// In order of preference. A space stands for any run of spaces and tabs.
pub(super) const SEPARATORS: [char; 5] = [';', '\t', ',', '|', ' '];

/// A line that is neither empty nor a comment, split at one separator.
pub(super) struct Row<'a> {
    pub line_index: usize,
    pub separator: char,
    pub cells: Vec<&'a str>,
    line: &'a str,
}

impl<'a> Row<'a> {
    pub fn parse(line_index: usize, line: &'a str, separator: char) -> Option<Self> {
        let cells = split_cells(line, separator)?;
        if cells.iter().all(|cell| cell.is_empty()) || is_comment(line, separator) {
            return None;
        }
        Some(Self { line_index, separator, cells, line })
    }

    /// Whether the first cell is a word, or is quoted where some other is not, as R's row names are.
    pub fn starts_with_label(&self) -> bool {
        let has_unquoted_cell = self.line.matches('"').count() < 2 * self.cells.len();
        (self.line.starts_with('"') && has_unquoted_cell) || !is_value(self.cells[0])
    }

    /// Whether the first cell could be the first row number of R or pandas. Before a comma it could be an integer part.
    fn starts_with_first_number(&self) -> bool {
        self.separator != ',' && ["0", "1"].contains(&self.cells[0])
    }

    /// Whether there are `cell_count` cells, apart from empty ones at the end.
    pub fn has_cell_count(&self, cell_count: usize) -> bool {
        self.cells.get(cell_count..).is_some_and(|rest| rest.iter().all(|cell| cell.is_empty()))
    }

    /// The number of cells before the `cell_count` that the header names: 1 for a row name, which the header omits.
    pub fn find_offset(&self, cell_count: usize) -> Option<usize> {
        let may_have_name = self.starts_with_label() || self.starts_with_first_number();
        (0..=usize::from(may_have_name)).find(|offset| self.has_cell_count(offset + cell_count))
    }

    pub fn has_number(&self) -> bool {
        self.cells.iter().any(|cell| parse_number(cell).is_some())
    }

    pub fn has_only_values(&self) -> bool {
        self.cells.iter().all(|cell| is_value(cell))
    }
}

/// Returns the trimmed cells of `line`, or `None` if a quote is not closed. The `csv` crate reports no such quote, and
/// cannot split at runs of blanks.
pub(super) fn split_cells(line: &str, separator: char) -> Option<Vec<&str>> {
    let is_separator = |character| character == separator || (separator == ' ' && character == '\t');
    let is_padding = |character: char| character.is_whitespace() && (separator == ' ' || character != separator);
    let mut cells = Vec::new();
    let mut rest = line.trim_end_matches(is_padding);
    loop {
        rest = rest.trim_start_matches(is_padding);
        // A doubled quote ends one quoted run and starts the next.
        let mut unquoted = rest;
        while let Some(quoted) = unquoted.strip_prefix('"') {
            unquoted = quoted.split_once('"')?.1;
        }
        let end = unquoted.find(is_separator).map(|offset| rest.len() - unquoted.len() + offset);
        cells.push(rest[..end.unwrap_or(rest.len())].trim().trim_matches('"').trim());
        match end {
            Some(end) => rest = &rest[end + 1..],
            None => return Some(cells),
        }
    }
}

/// Whether `line` starts with `#` or `%`, which a spreadsheet may have quoted. Its `#N/A` is a cell and not a comment.
pub(super) fn is_comment(line: &str, separator: char) -> bool {
    let text = line.trim_start_matches([' ', '"']);
    let text = if separator == '\t' { text } else { text.trim_start() };
    text.starts_with(['#', '%']) && !is_spreadsheet_error(text.split([separator, '"']).next().unwrap_or(text).trim())
}

fn is_spreadsheet_error(cell: &str) -> bool {
    cell.starts_with('#')
        && cell.len() > 1
        && (cell.ends_with(['!', '?', '#']) || cell.contains('/'))
        && !cell.contains(|character: char| character.is_whitespace() || character.is_lowercase())
}

/// An empty cell, or NumPy's or R's mark for one.
pub(super) fn is_missing(cell: &str) -> bool {
    cell.is_empty() || cell.eq_ignore_ascii_case("nan") || cell == "NA"
}

/// Whether `cell` is a number, valid or not, or is missing. Any other cell is a word.
pub(super) fn is_value(cell: &str) -> bool {
    is_missing(cell) || is_spreadsheet_error(cell) || parse_number(cell).is_some()
}

/// Also accepts a decimal comma, a typographic minus, and Fortran's exponents: `1.0D-01` and `1.0-100`.
pub(super) fn parse_number(cell: &str) -> Option<f64> {
    cell.parse().ok().or_else(|| {
        let mut text = cell.replace(',', ".").replace('−', "-").replace(['D', 'd'], "e");
        if let [.., b'0'..=b'9', b'+' | b'-', _, _, _] = text.as_bytes()
            && text.contains('.')
        {
            text.insert(text.len() - "-100".len(), 'e');
        }
        text.parse().ok()
    })
}

/// Collects the evidence on whether commas are decimal. A comma before exactly three digits may separate thousands.
#[derive(Default)]
pub(super) struct DecimalMarks {
    has_decimal_point: bool,
    /// Whether some comma cannot be a thousands separator.
    has_decimal_comma: bool,
    /// The line number and text of the first cell with a comma.
    first_comma: Option<(usize, String)>,
}

impl DecimalMarks {
    pub fn record(&mut self, cell: &str, line_number: usize) {
        self.has_decimal_point |= cell.contains('.');
        if let Some((integer_part, fraction)) = cell.split_once(',') {
            let integer_part = integer_part.trim_start_matches(['-', '−', '+']);
            self.has_decimal_comma |= fraction.len() != 3 || integer_part.len() > 3 || integer_part.starts_with('0');
            self.first_comma.get_or_insert_with(|| (line_number, cell.to_owned()));
        }
    }

    pub fn find_ambiguous_comma(self) -> Option<(usize, String)> {
        self.first_comma.filter(|_| self.has_decimal_point || !self.has_decimal_comma)
    }
}
