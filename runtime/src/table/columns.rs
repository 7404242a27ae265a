//! Matches the requested names with a file's column names. One column serves at most one name.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use raphson_dsl::normalise;

use crate::error::{Error, Result};

/// Which columns a table must have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ColumnSelection {
    /// The first `n` requested columns are required and the rest optional. Other columns are ignored.
    First(usize),
    /// Every requested column. Arrays may be the axes of a grid.
    Coordinates,
    /// Both requested columns, or else exactly two columns under any names.
    AllOrInOrder,
    /// Any of the requested columns. If one is missing, other columns are an error, since they may be misspellings.
    Any,
}

/// The name that data files use for `name`, and optionally the names of an array's dimensions: `u=uu[t,x]`.
#[derive(Clone, Debug)]
pub(crate) struct Alias {
    name: String,
    external_name: String,
    dimensions: Vec<String>,
    /// Whether some file has had a column `external_name`. An alias applies to every file, but need match only one.
    has_matched: Arc<AtomicBool>,
}

impl Alias {
    pub fn parse(text: &str) -> Result<Self> {
        let syntax_error = || Error::Input(format!("`--map {text}` is not of the form `u=uu` or `u=uu[t,x]`"));
        let (name, rest) = text.split_once('=').ok_or_else(syntax_error)?;
        let (external_name, dimensions) =
            rest.trim().strip_suffix(']').and_then(|rest| rest.split_once('[')).unwrap_or((rest, ""));
        let normalise = |name: &str| normalise(name.trim());
        let alias = Self {
            name: normalise(name),
            external_name: normalise(external_name),
            dimensions: dimensions.split_terminator(',').map(normalise).collect(),
            has_matched: Arc::default(),
        };
        if alias.name.is_empty() || alias.external_name.is_empty() {
            return Err(syntax_error());
        }
        Ok(alias)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Fails unless a file that was read has had this alias's column.
    pub fn check_matched(&self) -> Result<()> {
        if self.has_matched.load(Ordering::Relaxed) {
            return Ok(());
        }
        let Self { name, external_name, .. } = self;
        Err(Error::Input(format!(
            "`--map {name}={external_name}` matches nothing: no table that was read has a column or an array \
             `{external_name}`; correct it, or remove the flag"
        )))
    }

    /// The column that supplies `name`, if that is this alias's name, or a component of it such as `h.re`.
    fn translate(&self, name: &str) -> Option<String> {
        let suffix = name.strip_prefix(&self.name).filter(|suffix| suffix.is_empty() || suffix.starts_with('.'))?;
        Some(format!("{}{suffix}", self.external_name))
    }
}

/// What the column names of a problem's files can mean.
pub(crate) struct Aliases<'a> {
    pub entries: &'a [Alias],
    /// Every name of the problem that a column can supply.
    pub problem_names: Vec<&'a str>,
}

/// The name of a file's column or array.
#[derive(Clone, PartialEq)]
pub(super) struct ColumnName {
    pub text: String,
    /// `text` without a unit.
    pub name: String,
    /// False for an array of strings or structs, which cannot be a misspelt column.
    pub is_numeric: bool,
}

impl ColumnName {
    /// A unit may follow the name, as in `u (m/s)` or `t[s]`.
    pub fn new(text: &str) -> Self {
        let text = normalise(text.trim());
        let name = match text.find(['(', '[']).map(|start| text.split_at(start)) {
            Some((name, unit)) if name.ends_with(' ') || (!name.is_empty() && is_one_group(unit)) => name.trim_end(),
            _ => &text,
        };
        Self { name: name.to_owned(), text, is_numeric: true }
    }

    fn equals(&self, name: &str) -> bool {
        self.text == name || self.name == name
    }
}

/// The number of brackets that `text` opens and does not close.
pub(super) fn count_open_brackets(text: &str) -> usize {
    text.matches(['(', '[']).count().saturating_sub(text.matches([')', ']']).count())
}

/// Whether the first bracket of `text` closes at its end, unlike that of `(a)/d(b)`.
fn is_one_group(text: &str) -> bool {
    let mut closing_indices = text.match_indices([')', ']']).map(|(index, _)| index);
    closing_indices.find(|&index| count_open_brackets(&text[..=index]) == 0) == Some(text.len() - 1)
}

/// The columns to read from a file.
pub(super) struct Request<'a> {
    pub names: &'a [&'a str],
    pub selection: ColumnSelection,
    pub aliases: Aliases<'a>,
}

/// The result of [`Request::resolve_columns`].
#[derive(Default)]
pub(super) struct Resolution {
    /// For each requested name, the index of its column.
    pub indices: Vec<Option<usize>>,
    /// The names of all columns.
    pub column_names: Vec<String>,
    /// The names of the numeric columns that serve no name.
    pub unmatched_names: Vec<String>,
}

impl Request<'_> {
    /// The dimensions that an alias gives to the array `column` of `name`.
    pub fn find_dimensions(&self, name: &str, column: &ColumnName) -> &[String] {
        let mut aliases = self.aliases.entries.iter().rev();
        let alias = aliases.find(|alias| alias.translate(name).is_some_and(|external| column.equals(&external)));
        alias.map_or(&[], |alias| &alias.dimensions)
    }

    /// Whether `column` has a name of the problem, or is the column of an alias.
    pub fn is_known(&self, column: &ColumnName) -> bool {
        self.aliases.problem_names.contains(&column.name.as_str()) || self.is_aliased(column)
    }

    fn is_aliased(&self, column: &ColumnName) -> bool {
        self.aliases.entries.iter().any(|alias| column.equals(&alias.external_name))
    }

    pub fn required_count(&self) -> usize {
        match self.selection {
            ColumnSelection::First(count) => count,
            ColumnSelection::Coordinates | ColumnSelection::AllOrInOrder => self.names.len(),
            ColumnSelection::Any => 0,
        }
    }

    /// For each requested name, the indices of the matching columns. Each rule sees only the names and the columns
    /// that the earlier rules left: an alias, the exact name, then the name in another case.
    pub fn match_columns(&self, columns: &[ColumnName]) -> Vec<Vec<usize>> {
        let mut matches = vec![Vec::new(); self.names.len()];
        let mut apply_rule = |is_match: &dyn Fn(&str, &ColumnName) -> bool| {
            let mut free_indices: Vec<_> = (0..columns.len()).collect();
            free_indices.retain(|index| !matches.iter().flatten().any(|used_index| used_index == index));
            for (name, indices) in self.names.iter().zip(&mut matches).filter(|(_, indices)| indices.is_empty()) {
                indices.extend(free_indices.iter().filter(|&&index| is_match(name, &columns[index])));
            }
        };
        // Where `--map` gives one name several columns, the last that the file has applies.
        let find_external_name = |name: &str| {
            let mut external_names = self.aliases.entries.iter().rev().filter_map(|alias| alias.translate(name));
            external_names.find(|external| columns.iter().any(|column| column.equals(external)))
        };
        apply_rule(&|name, column| find_external_name(name).is_some_and(|external| column.equals(&external)));
        apply_rule(&|name, column| column.text == name);
        apply_rule(&|name, column| column.name == name);
        // In `x,time,T`, the column `T` is not the coordinate `t` if it is the problem's field.
        let has_other_columns = columns.len() > self.names.len();
        apply_rule(&|name, column| {
            column.name.chars().flat_map(char::to_lowercase).eq(name.chars().flat_map(char::to_lowercase))
                && !self.is_aliased(column)
                && !(has_other_columns && self.is_known(column))
        });
        matches
    }

    /// Matches and checks `columns`. An error message lacks its subject, which the caller prepends.
    pub fn resolve_columns(&self, columns: &[ColumnName]) -> Result<Resolution, String> {
        self.record_matched_aliases(columns);
        let matches = self.match_columns(columns);
        let mut resolution = Resolution::default();
        for (index, column) in columns.iter().enumerate() {
            let users = self.names.iter().zip(&matches).filter(|(_, indices)| indices.contains(&index));
            match users.map(|(name, _)| name).collect::<Vec<_>>()[..] {
                [first, second, ..] => {
                    return Err(format!(
                        "has one column `{}` for both `{first}` and `{second}`; `--map` each to its own",
                        column.text
                    ));
                }
                [] if column.is_numeric && !["", "task"].contains(&column.name.to_lowercase().as_str()) => {
                    resolution.unmatched_names.push(column.name.clone());
                }
                _ => {}
            }
            resolution.column_names.push(column.name.clone());
        }
        let missing: Vec<_> =
            self.names.iter().zip(&matches).filter(|(_, indices)| indices.is_empty()).map(|(&name, _)| name).collect();
        let format_flags = || format_map_flags(&missing, &resolution.unmatched_names);
        if let Some(name) = self.names[..self.required_count()].iter().find(|name| missing.contains(name)) {
            return Err(format!(
                "has no column `{name}`; it has {}{}",
                resolution.column_names.join(", "),
                format_flags()
            ));
        }
        if let Some((name, _)) = self.names.iter().zip(&matches).find(|(_, indices)| indices.len() > 1) {
            return Err(format!("has two columns `{name}`; keep one"));
        }
        if let Some(column) = resolution.unmatched_names.first()
            && self.selection == ColumnSelection::Any
            && !missing.is_empty()
        {
            let names = self.names.join(", ");
            return Err(format!(
                "has a column `{column}`, which is none of {names}; rename or remove it{}",
                format_flags()
            ));
        }
        resolution.indices = matches.iter().map(|indices| indices.first().copied()).collect();
        Ok(resolution)
    }

    pub fn record_matched_aliases(&self, columns: &[ColumnName]) {
        for alias in self.aliases.entries {
            let mut external_names = self.aliases.problem_names.iter().filter_map(|name| alias.translate(name));
            let has_column = external_names.any(|external| columns.iter().any(|column| column.equals(&external)));
            alias.has_matched.fetch_or(has_column, Ordering::Relaxed);
        }
    }
}

/// A suffix for an error message: `--map` flags that pair `missing` names with the most similar `unmatched` columns.
pub(super) fn format_map_flags(missing: &[&str], unmatched: &[String]) -> String {
    let mut candidates = Vec::new();
    for &name in missing.iter().filter(|&&name| name != "task") {
        for column in unmatched {
            candidates.push((
                strsim::jaro_winkler(&name.to_lowercase(), &column.to_lowercase()),
                name,
                column.as_str(),
            ));
        }
    }
    candidates.sort_by(|(a, ..), (b, ..)| b.total_cmp(a));
    let mut chosen: Vec<(&str, &str)> = Vec::new();
    for (similarity, name, column) in candidates {
        let is_unused = chosen.iter().all(|&(used_name, used_column)| used_name != name && used_column != column);
        if is_unused && (similarity > 0.0 || chosen.is_empty()) {
            chosen.push((name, column));
        }
    }
    let format_flag = |(name, column): (&str, &str)| {
        let needs_quotes = !column.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
        if needs_quotes { format!("--map '{name}={column}'") } else { format!("--map {name}={column}") }
    };
    let flags = chosen.into_iter().map(format_flag).collect::<Vec<_>>().join(" ");
    if flags.is_empty() { flags } else { format!(". If the file only uses other names, add `{flags}`") }
}
