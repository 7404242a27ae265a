//! Compile errors as data: span, message, hint and suggested fix. Files and macros share them.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Patch, Renderer, Snippet};
use serde::{Deserialize, Serialize};

/// A range of bytes in the source text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn new(start: usize, end: usize) -> Self {
        Self { start, end }
    }

    pub fn to(self, last: Span) -> Self {
        Self::new(self.start, last.end)
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

/// One error in a problem.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub span: Span,
    pub message: String,
    pub hint: Option<String>,
    /// A suggested fix: the replacement text for a span.
    pub fix: Option<(Span, String)>,
}

pub(crate) type Fallible<T> = Result<T, Diagnostic>;

impl Diagnostic {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, message: message.into(), hint: None, fix: None }
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    pub fn fix(mut self, span: Span, text: impl Into<String>) -> Self {
        self.fix = Some((span, text.into()));
        self
    }

    /// Suggests the closest of `candidates` as a replacement for `name`, which the span covers, or else gives `hint`.
    pub(crate) fn suggest<'a>(self, name: &str, candidates: impl Iterator<Item = &'a str>, hint: String) -> Self {
        let length = name.chars().count();
        let distance = |other: &str| strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase());
        let similar = candidates.filter(|other| length < 64 && other.chars().count().abs_diff(length) <= 2);
        match similar.map(|other| (distance(other), !name.starts_with(other), other)).min() {
            Some((distance, _, other)) if distance * 3 <= length => {
                let span = self.span;
                self.hint(format!("did you mean `{other}`?")).fix(span, other)
            }
            _ => self.hint(hint),
        }
    }

    /// Renders the diagnostic under its line of `source`, in the style of rustc.
    pub fn render(&self, source: &str, path: &str) -> String {
        let snippet = Snippet::source(source).path(path).annotation(AnnotationKind::Primary.span(self.span.range()));
        let error = Level::ERROR.primary_title(&self.message).element(snippet);
        let report = match (&self.hint, &self.fix) {
            (Some(hint), Some((span, text))) => {
                let patched = Snippet::source(source).path(path).patch(Patch::new(span.range(), text));
                vec![error, Level::HELP.secondary_title(hint).element(patched)]
            }
            (Some(hint), None) => vec![error.element(Level::HELP.message(hint))],
            _ => vec![error],
        };
        Renderer::plain().render(&report)
    }
}

/// Renders `diagnostics`, separated by blank lines.
pub fn render_all(diagnostics: &[Diagnostic], source: &str, path: &str) -> String {
    diagnostics.iter().map(|diagnostic| diagnostic.render(source, path)).collect::<Vec<_>>().join("\n\n")
}
