//! Converts a parse error to a diagnostic with a suggested fix.

use pest::error::{Error, ErrorVariant, InputLocation};

use super::parse::Rule;
use crate::{Diagnostic, Span};

const STATEMENTS: [&str; 15] = [
    "domain", "region", "split", "field", "complex", "param", "input", "let", "fn", "periodic", "exact", "guess",
    "unknown", "observe", "method",
];
const CONNECTIVES: [&str; 7] = ["at", "on", "in", "where", "from", "and", "or"];

/// Symbols from papers and from other languages, with their equivalents in this one.
const SYMBOL_REPLACEMENTS: [(&str, &str); 18] = [
    ("−", "-"),
    ("–", "-"),
    ("×", "*"),
    ("·", "*"),
    ("⋅", "*"),
    ("∗", "*"),
    ("÷", "/"),
    ("²", "^2"),
    ("³", "^3"),
    ("⁴", "^4"),
    ("≤", "<="),
    ("≥", ">="),
    ("∈", "in"),
    ("∇²", "lap"),
    ("∇", "grad"),
    ("&&", "and"),
    ("||", "or"),
    (":=", "="),
];

fn in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Explains why the `statement` of `text` did not parse.
pub(super) fn explain(error: &Error<Rule>, text: &str, statement: Span) -> Diagnostic {
    let (InputLocation::Pos(offset) | InputLocation::Span((offset, _))) = error.location;
    let rest = text[statement.start + offset..statement.end].trim_start();
    let at = statement.end - rest.len();
    let before = text[statement.start..at].trim_end();
    let word = rest.split(|c| !in_word(c)).next().unwrap_or_default();
    let found = &rest[..word.len().max(rest.chars().next().map_or(0, char::len_utf8))];
    let span = Span::new(at, at + found.len());
    let expected: &[Rule] = match &error.variant {
        ErrorVariant::ParsingError { positives, .. } => positives,
        ErrorVariant::CustomError { .. } => &[],
    };

    if let Some((typed, replacement)) = SYMBOL_REPLACEMENTS.iter().find(|(typed, _)| rest.starts_with(typed)) {
        let span = Span::new(at, at + typed.len());
        return Diagnostic::new(span, format!("`{typed}` is not part of the language"))
            .hint(format!("write `{replacement}`"))
            .fix(span, *replacement);
    }
    if found == "=" && before.matches(['(', '[']).count() > before.matches([')', ']']).count() {
        return Diagnostic::new(span, "`=` does not compare").hint("a comparison is `<`, `<=`, `>` or `>=`");
    }
    if let Some((letters, _)) =
        rest.strip_prefix('{').filter(|_| before.ends_with('_')).and_then(|rest| rest.split_once('}'))
    {
        let span = Span::new(at, at + letters.len() + 2);
        return Diagnostic::new(span, "a subscript takes no braces").hint("remove them").fix(span, letters);
    }
    if found == "=" && before.ends_with('=') {
        return Diagnostic::new(span, "an equation has a single `=`").hint("remove one").fix(span, "");
    }
    if found == "'" {
        return Diagnostic::new(span, "a prime does not say which coordinate it means")
            .hint("write a derivative as a subscript, as in `u_x` or `u_tt`");
    }
    if before.is_empty() && rest.starts_with(['*', '/', '=', '^']) || before.is_empty() && CONNECTIVES.contains(&word) {
        return Diagnostic::new(span, format!("a statement cannot start with `{found}`"))
            .hint("to go on from the line above, end that line in an operator or a comma, or join the two lines");
    }
    let reserved = STATEMENTS.contains(&word) || CONNECTIVES.contains(&word);
    let after_value = expected.contains(&Rule::times_over);
    if STATEMENTS.contains(&word) && expected.contains(&Rule::end) {
        let gap = Span::new(statement.start + before.len(), statement.start + before.len());
        return Diagnostic::new(span, format!("`{word}` starts a new statement"))
            .hint("end the last one first")
            .fix(gap, ";");
    }
    if after_value && !reserved && (!word.is_empty() || found == "(") {
        return missing_operator(before, statement.start, span);
    }
    let found = if found.is_empty() { "the end of the statement".to_owned() } else { format!("`{found}`") };
    let diagnostic = Diagnostic::new(span, format!("expected {}, found {found}", describe(expected)));
    let keyword = text[statement.range()].split(|c| !in_word(c)).next().unwrap_or_default();
    match example_statement(keyword) {
        _ if reserved && expected.contains(&Rule::name) => {
            diagnostic.hint(format!("`{word}` is a keyword, not a name"))
        }
        Some(form) => diagnostic.hint(format!("the form is `{form}`")),
        None if rest.is_empty()
            && (before.starts_with('+') || text[statement.end..].trim_start().starts_with(['+', '-'])) =>
        {
            diagnostic.hint("a statement ends with its line; to go on, end the line in the operator")
        }
        None if rest.is_empty() && expected.contains(&Rule::equals) => {
            diagnostic.hint("an equation needs both sides").fix(span, " = 0")
        }
        None if rest.starts_with('=') => {
            diagnostic.hint("a statement has one `=`, and a condition one place, as in `u = 0 at x = 0`")
        }
        None => diagnostic,
    }
}

/// Two values in a row: a product without its `*`, or a statement whose keyword is mistyped.
fn missing_operator(before: &str, start: usize, span: Span) -> Diagnostic {
    let gap = Span::new(start + before.len(), span.start);
    if before.chars().all(char::is_alphabetic) && before.len() > 1 {
        let diagnostic = Diagnostic::new(Span::new(start, gap.start), format!("`{before}` starts no statement"));
        let diagnostic = diagnostic.suggest(before, STATEMENTS.into_iter().chain(["output"]), String::new());
        if diagnostic.fix.is_some() {
            return diagnostic;
        }
    }
    let last = before.rsplit(|c| !in_word(c)).next().unwrap_or_default();
    if crate::Function::ALL.iter().any(|function| function.name() == last) {
        return Diagnostic::new(span, "a function's argument needs brackets").hint(format!("write `{last}(...)`"));
    }
    Diagnostic::new(span, "two values in a row: there is no implicit product").hint("write the `*`").fix(gap, "*")
}

fn example_statement(keyword: &str) -> Option<&'static str> {
    Some(match keyword {
        "domain" => "domain x in [0, 1], t in [0, 2]",
        "region" => "region hole: x^2 + y^2 > 0.25",
        "split" => "split x = 0.5",
        "field" => "field u, v",
        "complex" => "complex field h",
        "param" => "param g = 0.01 in [0.001, 0.05]",
        "input" => "input u0(x) = sin(x)",
        "let" => "let q = u*u_x",
        "fn" => "fn f(a, b) = a*b",
        "periodic" => "periodic x",
        "exact" => "exact u = sin(x)",
        "guess" => "guess u = sin(x)",
        "unknown" => "unknown k = 1",
        "observe" => "observe u from \"data.csv\"",
        "output" => "output heat = integral(-dn(u)) on boundary",
        "method" => "method { tol = 1e-8 }",
        _ => return None,
    })
}

fn describe(expected: &[Rule]) -> String {
    let after_value = expected.contains(&Rule::times_over);
    let mut descriptions: Vec<&str> = Vec::new();
    for rule in expected {
        let description = match rule {
            Rule::times_over => "an operator",
            Rule::signed | Rule::expression | Rule::number | Rule::relation => return "a value".to_owned(),
            Rule::name => "a name",
            Rule::path => "a path in double quotes",
            Rule::equals => "`=`",
            Rule::comma => "`,`",
            Rule::colon => "`:`",
            Rule::open_paren if !after_value => "`(`",
            Rule::close_paren => "`)`",
            Rule::open_square => "`[`",
            Rule::close_square => "`]`",
            Rule::open_brace => "`{`",
            Rule::close_brace => "`}`",
            Rule::kw_field => "`field`",
            Rule::kw_in => "`in`",
            Rule::kw_from => "`from`",
            Rule::kw_at => "`at`",
            Rule::kw_on => "`on`",
            Rule::kw_where => "`where`",
            Rule::end => "the end of the statement",
            _ => continue,
        };
        descriptions.push(description);
    }
    match descriptions.split_last() {
        None => "a statement".to_owned(),
        Some((last, [])) => (*last).to_owned(),
        Some((last, others)) => format!("{} or {last}", others.join(", ")),
    }
}
