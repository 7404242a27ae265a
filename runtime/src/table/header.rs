//! The header of a text table: its cells, and the source of each requested column in a row.
//!
//! COMSOL writes a column per time or param value, as in `u (K) @ t=0.5, k=2`. The columns with the same assignments
//! form a group, in which `t` and `k` are constant columns. A line of the file gives one row per group.

use super::cells::{is_value, parse_number, split_cells};
use super::columns::{ColumnName, Request, Resolution, count_open_brackets};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    /// An index among the header's cells.
    Cell(usize),
    Constant(f64),
}

#[derive(Clone, PartialEq)]
struct HeaderCell {
    column: ColumnName,
    /// The text after `@`.
    assignments: String,
}

/// One line, split at one separator.
#[derive(Clone, PartialEq)]
pub(super) struct Header {
    cells: Vec<HeaderCell>,
}

/// For each group, the source of each requested name.
pub(super) type Layout = Vec<Vec<Option<Source>>>;

impl Header {
    /// Returns `None` unless `line` has a word. A comment mark is ignored.
    pub fn parse(line: &str, separator: char) -> Option<Self> {
        let line = line.trim_start_matches(' ').trim_start_matches(['#', '%']);
        let tokens = split_cells(line, separator).filter(|tokens| !tokens.iter().all(|token| is_value(token)))?;
        let mut texts = Vec::<String>::new();
        for token in tokens {
            match texts.last_mut() {
                Some(text) if continues_cell(text, token, separator) => *text += &format!(" {token}"),
                _ => texts.push(token.to_owned()),
            }
        }
        texts.truncate(texts.iter().rposition(|text| !text.is_empty())? + 1);
        let parse_cell = |text: &String| {
            let (name, assignments) = text.split_once('@').filter(|(_, rest)| rest.contains('=')).unwrap_or((text, ""));
            HeaderCell { column: ColumnName::new(name), assignments: assignments.to_owned() }
        };
        Some(Self { cells: texts.iter().map(parse_cell).collect() })
    }

    pub fn cell_count(&self) -> usize {
        self.cells.len()
    }

    /// Whether `other` has the same names, but in another order or with other assignments.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let [names, other_names] = [self, other].map(|header| {
            let mut names: Vec<_> = header.cells.iter().map(|cell| &cell.column.name).collect();
            names.sort();
            names
        });
        self != other && names == other_names
    }

    /// The distinct assignments in order, or one empty text if there are none.
    fn list_groups(&self) -> Vec<&str> {
        let mut groups = Vec::new();
        for HeaderCell { assignments, .. } in &self.cells {
            if !assignments.is_empty() && !groups.contains(&assignments.as_str()) {
                groups.push(assignments.as_str());
            }
        }
        if groups.is_empty() { vec![""] } else { groups }
    }

    /// The columns of `group`, and their sources.
    fn list_columns(&self, group: &str) -> (Vec<ColumnName>, Vec<Source>) {
        let cells = self.cells.iter().enumerate().filter(|(_, cell)| ["", group].contains(&cell.assignments.as_str()));
        let (mut columns, mut sources): (Vec<_>, Vec<_>) =
            cells.map(|(index, cell)| (cell.column.clone(), Source::Cell(index))).unzip();
        for assignment in group.split([' ', ';']) {
            if let Some((name, value)) = assignment.split_once('=')
                && let Some(value) = parse_number(value.trim_end_matches(',')).filter(|value| value.is_finite())
                && columns.iter().all(|column| column.name != name)
            {
                columns.push(ColumnName::new(name));
                sources.push(Source::Constant(value));
            }
        }
        (columns, sources)
    }

    /// For each requested name, its first source in the first group.
    pub fn match_sources(&self, request: &Request) -> Vec<Option<Source>> {
        let (columns, sources) = self.list_columns(self.list_groups()[0]);
        request.match_columns(&columns).iter().map(|indices| indices.first().map(|&index| sources[index])).collect()
    }

    pub fn record_matched_aliases(&self, request: &Request) {
        request.record_matched_aliases(&self.list_columns(self.list_groups()[0]).0);
    }

    /// Fails as [`Request::resolve_columns`] does, and where no requested name tells two groups apart.
    pub fn resolve(&self, request: &Request) -> Result<(Layout, Resolution), String> {
        let list_constants = |sources: &[Option<Source>]| {
            sources
                .iter()
                .map(|source| source.filter(|source| matches!(source, Source::Constant(_))))
                .collect::<Vec<_>>()
        };
        let mut layout = Layout::new();
        let mut constants_by_group = Vec::new();
        let mut combined: Option<Resolution> = None;
        for group in self.list_groups() {
            let (columns, column_sources) = self.list_columns(group);
            let resolution = request.resolve_columns(&columns)?;
            let sources: Vec<_> = resolution.indices.iter().map(|index| index.map(|k| column_sources[k])).collect();
            if layout.contains(&sources) {
                continue;
            }
            let constants = list_constants(&sources);
            if constants_by_group.contains(&constants) {
                return Err(format!(
                    "has columns `@{group}` that differ from earlier ones in no coordinate or param; `--map` one to \
                     the name after `@`, or keep one set of columns"
                ));
            }
            constants_by_group.push(constants);
            layout.push(sources);
            match &mut combined {
                Some(combined) => combined.indices.iter_mut().zip(resolution.indices).for_each(|(a, b)| *a = a.or(b)),
                None => combined = Some(resolution),
            }
        }
        Ok((layout, combined.expect("there is at least one group")))
    }
}

/// Whether `token` belongs to the unit or the assignments of the cell that starts with `text`.
fn continues_cell(text: &str, token: &str, separator: char) -> bool {
    let is_assignment = text.contains('@') && token.contains('=') && !token.contains('@');
    let starts_suffix = token.starts_with(['(', '[', '@']) || text.ends_with('@') || count_open_brackets(text) > 0;
    is_assignment || (separator == ' ' && starts_suffix)
}
