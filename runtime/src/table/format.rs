//! Detects the header and the separator of a text table.
//!
//! The header is the last line of words above the first row of numbers, and has as many cells as that row. Of several
//! such lines, one with more of the requested names is preferred, and then one that is not a comment.

use super::cells::{Row, SEPARATORS, is_comment, is_value};
use super::columns::{ColumnSelection, Request, Resolution};
use super::header::{Header, Layout, Source};

/// The number of lines searched for the header and the first row, which may follow a title or notes.
const MAX_PREAMBLE_LINES: usize = 128;

/// A line number, if one applies, and a message.
pub(super) type TextError = (Option<usize>, String);

pub(super) fn detect_format(text: &str, request: &Request) -> Result<Format, TextError> {
    Preamble::parse(text, request).detect_format(request)
}

/// The kinds of header line, from the least likely to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LineKind {
    /// `numpy.savetxt` writes its header as a comment, which need not have the separator of the rows.
    CommentWithOtherSeparator,
    Comment,
    Plain,
}

/// A line of words, which may be the header of rows with `separator`.
struct Candidate {
    line_index: usize,
    separator: char,
    kind: LineKind,
    header: Header,
    sources: Vec<Option<Source>>,
}

impl Candidate {
    fn parse(line_index: usize, line: &str, separator: char, request: &Request) -> Option<Self> {
        let create = |header: Header, kind| {
            let sources = header.match_sources(request);
            Self { line_index, separator, kind, header, sources }
        };
        let kind = if is_comment(line, separator) { LineKind::Comment } else { LineKind::Plain };
        let candidate = create(Header::parse(line, separator)?, kind);
        if kind == LineKind::Comment
            && (separator == ' ' || !line.contains(separator))
            && let Some(header) = Header::parse(&line.replace(SEPARATORS, " "), ' ')
            && let other = create(header, LineKind::CommentWithOtherSeparator)
            && other.count_matches() > candidate.count_matches().max(1)
        {
            return Some(other);
        }
        Some(candidate)
    }

    fn count_matches(&self) -> usize {
        self.sources.iter().flatten().count()
    }

    fn has_required_names(&self, request: &Request) -> bool {
        self.count_matches() > 0 && self.sources[..request.required_count()].iter().all(Option::is_some)
    }

    fn is_above(&self, row: &Row) -> bool {
        self.line_index < row.line_index && self.separator == row.separator
    }

    fn fits_row_of_values(&self, row: &Row) -> bool {
        self.is_above(row) && row.has_cell_count(self.header.cell_count()) && row.has_only_values()
    }

    /// Whether `row` has a value under a requested name. It may also have labels, or a row name.
    fn fits_labelled_row(&self, row: &Row) -> bool {
        let offset = self.is_above(row).then(|| row.find_offset(self.header.cell_count())).flatten();
        let Some(offset) = offset.filter(|&offset| offset == 0 || self.kind == LineKind::Plain) else { return false };
        self.sources
            .iter()
            .any(|source| matches!(source, Some(Source::Cell(index)) if is_value(row.cells[offset + index])))
    }
}

/// The first lines of a file, split at each separator.
struct Preamble<'a> {
    rows: Vec<Row<'a>>,
    candidates: Vec<Candidate>,
}

/// How to read the rows of a file.
pub(super) struct Format {
    /// The index of the first line that is not a note or the header.
    pub first_line_index: usize,
    pub separator: char,
    /// `None` for two columns that are read by position.
    pub header: Option<Header>,
    /// Whether rows may start with a cell that the header does not name.
    pub may_have_row_names: bool,
    pub layout: Layout,
    pub resolution: Resolution,
}

impl<'a> Preamble<'a> {
    fn parse(text: &'a str, request: &Request) -> Self {
        let mut preamble = Self { rows: Vec::new(), candidates: Vec::new() };
        for (line_index, line) in text.lines().enumerate().take(MAX_PREAMBLE_LINES) {
            for separator in SEPARATORS {
                preamble.rows.extend(Row::parse(line_index, line, separator));
                preamble.candidates.extend(Candidate::parse(line_index, line, separator, request));
            }
        }
        preamble
    }

    /// The best of the candidates that fit the first row that any of them fits.
    fn find_fitting(&self, fits: impl Fn(&Candidate, &Row) -> bool) -> Option<&Candidate> {
        self.rows.chunk_by(|a, b| a.line_index == b.line_index).find_map(|splits| {
            let fitting = self.candidates.iter().filter(|candidate| splits.iter().any(|row| fits(candidate, row)));
            // `max_by_key` returns the last maximum, so the reversal prefers the first separator.
            fitting.rev().max_by_key(|line| (line.count_matches(), line.kind, line.line_index))
        })
    }

    fn find_header(&self, request: &Request) -> Option<&Candidate> {
        let is_complete = |candidate: &Candidate| candidate.has_required_names(request);
        let best =
            self.find_fitting(|candidate, row| is_complete(candidate) && candidate.fits_row_of_values(row)).or_else(
                || self.find_fitting(|candidate, row| is_complete(candidate) && candidate.fits_labelled_row(row)),
            )?;
        // Rows may lie between two copies of the header.
        self.candidates
            .iter()
            .find(|copy| copy.header == best.header && copy.separator == best.separator && copy.kind >= best.kind)
    }

    /// The line that an error message should treat as the header, where [`Self::find_header`] finds none.
    fn guess_header(&self) -> Option<&Candidate> {
        let named = self.candidates.iter().rev().max_by_key(|candidate| candidate.count_matches());
        let fitting = self.find_fitting(Candidate::fits_row_of_values);
        fitting
            .filter(|line| line.kind == LineKind::Plain)
            .or(named.filter(|line| line.count_matches() > 0))
            .or(fitting)
    }

    fn detect_format(&self, request: &Request) -> Result<Format, TextError> {
        let header = self.find_header(request);
        if header.is_none()
            && request.selection == ColumnSelection::AllOrInOrder
            && let Some(row) =
                self.rows.iter().find(|row| row.cells.len() > 1 && row.has_cell_count(2) && row.has_only_values())
        {
            return self.detect_positional_format(row, request);
        }
        let Some(candidate) = header.or_else(|| self.guess_header()) else {
            let example = request.names[..request.required_count().max(1)].join(",");
            return Err((None, format!("no header names the columns; add a first line such as `{example}`")));
        };
        let Candidate { line_index, separator, kind, ref header, .. } = *candidate;
        let (layout, resolution) = header
            .resolve(request)
            .map_err(|message| (None, format!("the header on line {} {message}", line_index + 1)))?;
        self.check_no_row_above(line_index, separator, header.cell_count())?;
        Ok(Format {
            first_line_index: line_index + 1,
            separator,
            header: Some(header.clone()),
            may_have_row_names: kind == LineKind::Plain,
            layout,
            resolution,
        })
    }

    /// Two columns from `first_row` on. They are in the requested order, unless a header has one name in the other.
    fn detect_positional_format(&self, first_row: &Row, request: &Request) -> Result<Format, TextError> {
        let Row { line_index, separator, .. } = *first_row;
        self.check_no_row_above(line_index, separator, 2)?;
        let fitting: Vec<_> =
            self.candidates.iter().filter(|candidate| candidate.fits_row_of_values(first_row)).collect();
        let previous_row = self.rows.iter().rfind(|row| row.line_index < line_index && row.separator == separator);
        let mut order = [0, 1];
        if let Some(candidate) = fitting.iter().rfind(|candidate| candidate.count_matches() > 0) {
            candidate.header.record_matched_aliases(request);
            if candidate.sources[0] == Some(Source::Cell(1)) || candidate.sources[1] == Some(Source::Cell(0)) {
                let is_last = previous_row.is_none_or(|row| row.line_index <= candidate.line_index)
                    && fitting.iter().all(|other| other.line_index <= candidate.line_index);
                if !is_last || (candidate.kind != LineKind::Plain && separator == ' ') {
                    let names = request.names.join("` and `");
                    let message =
                        format!("this may be a title, or a header that swaps the columns; name them `{names}`");
                    return Err((Some(candidate.line_index + 1), message));
                }
                order.reverse();
            }
        } else if let Some(row) = previous_row.filter(|row| separator != ' ' && row.cells.len() > 1 && row.has_number())
        {
            let message = "this may be a note, or a row with an invalid cell; correct it, or start it with `#`";
            return Err((Some(row.line_index + 1), message.to_owned()));
        }
        let layout = vec![order.map(|index| Some(Source::Cell(index))).to_vec()];
        let resolution = Resolution { indices: order.map(Some).to_vec(), ..Resolution::default() };
        Ok(Format {
            first_line_index: line_index,
            separator,
            header: None,
            may_have_row_names: false,
            layout,
            resolution,
        })
    }

    /// Fails if a line that would be skipped as a note is a row of numbers.
    fn check_no_row_above(&self, line_index: usize, separator: char, cell_count: usize) -> Result<(), TextError> {
        let mut notes = self.rows.iter().filter(|row| row.line_index < line_index && row.separator == separator);
        let is_data = |row: &&Row| row.has_cell_count(cell_count) && row.has_only_values() && row.has_number();
        let Some(row) = notes.find(is_data) else { return Ok(()) };
        let message = format!(
            "these numbers are above the table on line {}; move them, or start the line with `#`",
            line_index + 1
        );
        Err((Some(row.line_index + 1), message))
    }
}
