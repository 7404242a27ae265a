//! Cuts text into statements, so that each is parsed, and may fail, on its own.

use crate::diagnostic::Fallible;
use crate::{Diagnostic, Span, limits};

pub(super) struct Statements {
    /// The source with spaces in place of comments, so that every byte keeps its offset.
    pub text: String,
    pub spans: Vec<Span>,
}

pub(super) fn split(source: &str) -> Fallible<Statements> {
    if source.len() > limits::MAX_SOURCE_BYTES {
        let message = format!("the problem is longer than the limit of {} MiB", limits::MAX_SOURCE_BYTES >> 20);
        return Err(Diagnostic::new(Span::default(), message).hint("name repeated parts with `let` or `fn`"));
    }
    let text = blank_comments(source);
    let (mut spans, mut open) = (Vec::new(), Vec::new());
    let (mut statement, mut quoted) = (None::<Span>, false);
    for (at, c) in text.char_indices() {
        let here = Span::new(at, at + c.len_utf8());
        quoted = in_quotes(quoted, c);
        match c {
            _ if quoted => {}
            '(' | '[' | '{' if open.len() == limits::MAX_NESTING_DEPTH => {
                let message = format!("brackets nest deeper than the limit of {}", limits::MAX_NESTING_DEPTH);
                return Err(Diagnostic::new(here, message).hint("name the inner parts with `let`"));
            }
            '(' | '[' | '{' => open.push((c, here)),
            // A bracket of the wrong kind is left for the grammar, which knows what it expected.
            ')' | ']' | '}' => drop(open.pop()),
            _ => {}
        }
        let ends_line = c == '\n' && statement.is_some_and(|span| !continues(&text[span.range()]));
        if open.is_empty() && !quoted && (c == ';' || ends_line) {
            spans.extend(statement.take());
        } else if !c.is_whitespace() && c != '\u{feff}' {
            statement = Some(statement.unwrap_or(here).to(here));
            // As in Rust, a block needs no `;` after it.
            spans.extend(
                statement.take_if(|span| c == '}' && open.is_empty() && text[span.start..].starts_with("method")),
            );
        }
    }
    if let Some(&(bracket, span)) = open.last() {
        return Err(unclosed(&text, bracket, span));
    }
    spans.extend(statement);
    Ok(Statements { text, spans })
}

fn in_quotes(quoted: bool, c: char) -> bool {
    c != '\n' && quoted != (c == '"')
}

fn blank_comments(source: &str) -> String {
    let mut text = String::with_capacity(source.len());
    let (mut quoted, mut comment) = (false, false);
    for (at, c) in source.char_indices() {
        let c = if c == '\r' { '\n' } else { c };
        comment = c != '\n' && (comment || !quoted && (c == '#' || source[at..].starts_with("//")));
        if comment {
            text.extend(std::iter::repeat_n(' ', c.len_utf8()));
        } else {
            quoted = in_quotes(quoted, c);
            text.push(c);
        }
    }
    text
}

fn continues(statement: &str) -> bool {
    let ends_in_word = |word| {
        statement
            .strip_suffix(word)
            .is_some_and(|rest: &str| !rest.ends_with(|c: char| c.is_alphanumeric() || c == '_'))
    };
    statement.ends_with(['+', '-', '*', '/', '^', '=', '<', '>', ',']) || ends_in_word("and") || ends_in_word("or")
}

fn unclosed(text: &str, bracket: char, span: Span) -> Diagnostic {
    let closer = match bracket {
        '(' => ')',
        '[' => ']',
        _ => '}',
    };
    let line = text[span.start..].lines().next().unwrap_or_default();
    let code = [" = ", " at ", " on ", ";"].iter().filter_map(|stop| line.find(stop)).min().filter(|_| bracket != '{');
    let end = span.start + code.unwrap_or(line.trim_end().len());
    Diagnostic::new(span, format!("this `{bracket}` is never closed"))
        .hint(format!("add a `{closer}`, perhaps here"))
        .fix(Span::new(end, end), closer)
}
