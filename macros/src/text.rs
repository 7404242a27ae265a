//! A macro's tokens as text for the one grammar, with the way back from bytes to tokens.

use proc_macro2::{Delimiter, Spacing, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote_spanned};
use raphson_dsl::Diagnostic;

#[derive(Default)]
pub struct Text {
    pub source: String,
    /// Each token's first byte and span. Stable Rust gives no positions of its own to go by.
    tokens: Vec<(usize, Span)>,
    /// Whether the next token must follow without a space.
    suppress_space: bool,
}

impl Text {
    pub fn new(tokens: &[TokenTree]) -> Self {
        let mut text = Self::default();
        text.extend(tokens.iter().cloned(), 0);
        text
    }

    fn extend(&mut self, tokens: impl Iterator<Item = TokenTree>, depth: usize) {
        let mut tokens = tokens.peekable();
        while let Some(token) = tokens.next() {
            match token {
                // A `///` comment arrives as `#[doc = "..."]`.
                TokenTree::Punct(hash) if hash.as_char() == '#' && tokens.peek().is_some_and(is_doc) => {
                    drop(tokens.next())
                }
                TokenTree::Punct(punct) => {
                    self.push(&punct.to_string(), punct.span());
                    self.suppress_space |= punct.spacing() == Spacing::Joint;
                }
                TokenTree::Group(group) => {
                    let (open, close) = match group.delimiter() {
                        Delimiter::Bracket => ("[", "]"),
                        Delimiter::Brace => ("{", "}"),
                        // An invisible group is an `$expr` from another macro, which must keep its precedence.
                        Delimiter::Parenthesis | Delimiter::None => ("(", ")"),
                    };
                    self.push(open, group.span_open());
                    // The compiler rejects anything this deep, from the brackets already written.
                    if depth <= raphson_dsl::limits::MAX_NESTING_DEPTH {
                        self.extend(group.stream().into_iter(), depth + 1);
                    }
                    self.push(close, group.span_close());
                }
                word => self.push(word.to_string().trim_start_matches("r#"), word.span()),
            }
        }
    }

    /// Spaces tokens as a person would, since messages quote this text, and so that `1.E-3` stays one number.
    fn push(&mut self, token: &str, span: Span) {
        let before = self.source.as_str();
        let in_word = |c: char| c.is_alphanumeric() || c == '_';
        let ends_value = before.ends_with(|c| in_word(c) || ").]".contains(c));
        let opens_exponent = before.strip_suffix(['e', 'E']).is_some_and(|digits| digits.ends_with('.'));
        let omits_space = match token {
            ")" | "]" | "," | ";" | ":" | "^" => true,
            "*" | "/" => ends_value,
            "(" => before.ends_with(in_word),
            "." => before.ends_with(|c: char| c.is_ascii_digit()),
            "+" | "-" => opens_exponent,
            _ => before.ends_with('.') && token.starts_with(['e', 'E']),
        };
        if !(self.suppress_space || omits_space || before.is_empty()) {
            self.source.push(if before.ends_with(';') { '\n' } else { ' ' });
        }
        self.suppress_space = match token {
            "(" | "[" | "." => true,
            "*" | "/" | "^" => ends_value,
            "+" | "-" => opens_exponent || !ends_value,
            _ => false,
        };
        self.tokens.push((self.source.len(), span));
        self.source += token;
    }

    fn span_at(&self, byte: usize) -> Span {
        let after = self.tokens.partition_point(|token| token.0 <= byte);
        self.tokens.get(after.saturating_sub(1)).map_or_else(Span::call_site, |token| token.1)
    }

    /// One `compile_error!` per error, reaching from its first token to its last.
    pub fn errors(&self, diagnostics: &[Diagnostic]) -> TokenStream {
        let error = |diagnostic: &Diagnostic| {
            let mut message = diagnostic.message.clone();
            if let Some(hint) = &diagnostic.hint {
                message += &format!("\nhelp: {hint}");
            }
            if let Some((span, text)) = &diagnostic.fix {
                let before = self.source[..span.start].rsplit('\n').next().unwrap_or_default();
                let after = self.source[span.end..].split('\n').next().unwrap_or_default();
                message += &format!("\n      {before}{text}{after}");
            }
            let last = diagnostic.span.end.saturating_sub(1).max(diagnostic.span.start);
            let body = quote_spanned!(self.span_at(last)=> { #message });
            quote_spanned!(self.span_at(diagnostic.span.start)=> ::core::compile_error! #body)
        };
        diagnostics.iter().map(error).collect()
    }
}

impl ToTokens for Text {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.source.to_tokens(tokens);
    }
}

fn is_doc(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Group(group) if group.stream().into_iter().next().is_some_and(|word| word.to_string() == "doc"))
}
