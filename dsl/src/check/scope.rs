//! What names mean.

use super::Checker;
use super::builtins::is_builtin;
use crate::diagnostic::Fallible;
use crate::syntax::Name;
use crate::{Diagnostic, MultiIndex, limits};

/// A declared name, with its index among its kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Symbol {
    Axis(usize),
    Field(usize),
    Param(usize),
    Input(usize),
    Unknown(usize),
    Let(usize),
    Fn(usize),
    /// Only later outputs see it, and only if nothing else has its name.
    Output(usize),
}

impl Symbol {
    fn kind(self) -> &'static str {
        match self {
            Self::Axis(_) => "a coordinate",
            Self::Field(_) => "a field",
            Self::Param(_) => "a param",
            Self::Input(_) => "an input",
            Self::Unknown(_) => "an unknown",
            Self::Let(_) => "a `let`",
            Self::Fn(_) => "a `fn`",
            Self::Output(_) => "an output",
        }
    }

    fn takes_subscripts(self) -> bool {
        matches!(self, Self::Field(_) | Self::Input(_) | Self::Let(_))
    }
}

/// What a name refers to, before its subscripts.
#[derive(Clone, Copy)]
pub(super) enum Resolution {
    Symbol(Symbol),
    /// An argument of the enclosing `fn` or input.
    Formal(usize),
    Pi,
    ImaginaryUnit,
    Normal,
}

impl Checker<'_> {
    pub(super) fn axis_named(&self, letter: &str) -> Option<usize> {
        self.program.axes.iter().position(|axis| axis.name == letter)
    }

    pub(super) fn axis(&self, name: &Name) -> Fallible<usize> {
        self.axis_named(&name.text).ok_or_else(|| {
            let names: Vec<_> = self.program.axes.iter().map(|axis| axis.name.as_str()).collect();
            let hint = format!("the coordinates are {}", names.join(", "));
            Diagnostic::new(name.span, format!("`{}` is not a coordinate", name.text)).suggest(
                &name.text,
                names.into_iter(),
                hint,
            )
        })
    }

    fn constant_named(&self, text: &str) -> Option<Resolution> {
        match text {
            "pi" | "π" => Some(Resolution::Pi),
            "normal" => Some(Resolution::Normal),
            "i" if self.program.components.len() > self.program.fields.len() => Some(Resolution::ImaginaryUnit),
            _ => None,
        }
    }

    pub(super) fn add_symbol(&mut self, name: &Name, symbol: Symbol) -> Fallible<()> {
        let called = matches!(symbol, Symbol::Fn(_) | Symbol::Input(_));
        if self.constant_named(&name.text).is_some() || called && is_builtin(&name.text) {
            let message = format!("`{}` is built in", name.text);
            return Err(Diagnostic::new(name.span, message).hint("use the built-in one, or pick another name"));
        }
        match self.symbols.insert(name.text.clone(), symbol) {
            None => Ok(()),
            Some(previous) => Err(Diagnostic::new(name.span, format!("`{}` is declared twice", name.text))
                .hint(format!("it is also {}; rename one of them", previous.kind()))),
        }
    }

    /// Rejects a declared name such as `u_x`, which would hide the derivative that it spells.
    pub(super) fn reject_derivative_name(&self, name: &Name) -> Fallible<()> {
        let Some((base, _)) = self.split_last_subscript(&name.text) else { return Ok(()) };
        match self.lookup(base, &[]) {
            Some((Resolution::Symbol(symbol), _)) if symbol.takes_subscripts() => {
                let message = format!("`{}` is declared, but also reads as a derivative of `{base}`", name.text);
                let renamed = format!("{base}{}", &name.text[base.len() + 1..]);
                Err(Diagnostic::new(name.span, message)
                    .hint("rename it, here and where it is used")
                    .fix(name.span, renamed))
            }
            _ => Ok(()),
        }
    }

    /// Splits off a last subscript made of coordinates.
    fn split_last_subscript<'t>(&self, text: &'t str) -> Option<(&'t str, Vec<usize>)> {
        let (base, letters) = text.rsplit_once('_').filter(|(_, letters)| !letters.is_empty())?;
        let axes = letters.chars().map(|letter| self.axis_named(letter.encode_utf8(&mut [0; 4])));
        Some((base, axes.collect::<Option<_>>()?))
    }

    pub(super) fn lookup(&self, mut text: &str, formals: &[Name]) -> Option<(Resolution, MultiIndex)> {
        let mut orders = MultiIndex::NONE;
        for _ in 0..limits::MAX_NESTING_DEPTH {
            let formal = formals.iter().position(|formal| formal.text == text).map(Resolution::Formal);
            let symbol = || self.symbols.get(text).map(|&symbol| Resolution::Symbol(symbol));
            if let Some(resolution) = formal.or_else(symbol).or_else(|| self.constant_named(text)) {
                return Some((resolution, orders));
            }
            let (base, axes) = self.split_last_subscript(text)?;
            (text, orders) = (base, axes.into_iter().fold(orders, MultiIndex::raised));
        }
        None
    }

    /// The meaning of a name, and the derivative that its subscripts ask for.
    pub(super) fn resolve(&self, name: &Name, formals: &[Name]) -> Fallible<(Resolution, MultiIndex)> {
        match self.lookup(&name.text, formals) {
            Some(found @ ((_, MultiIndex::NONE) | (Resolution::Formal(_), _))) => Ok(found),
            Some(found @ (Resolution::Symbol(symbol), _)) if symbol.takes_subscripts() => Ok(found),
            _ => Err(self.undeclared_error(name, formals)),
        }
    }

    fn undeclared_error(&self, name: &Name, formals: &[Name]) -> Diagnostic {
        let text = name.text.as_str();
        let diagnostic = Diagnostic::new(name.span, format!("`{text}` is not declared"));
        if let Some((base, letters)) = text.rsplit_once('_')
            && let Some(symbol) = self.symbols.get(base)
        {
            let invalid_letter = letters.chars().find(|letter| self.axis_named(&letter.to_string()).is_none());
            return diagnostic.hint(match invalid_letter {
                Some(letter) if symbol.takes_subscripts() => {
                    format!("it is not a derivative of `{base}`, because `{letter}` is not a coordinate of the domain")
                }
                _ => format!("`{base}` is {}; only a field, an input or a `let` takes a subscript", symbol.kind()),
            });
        }
        if let Some(cut) = text.char_indices().map(|(at, _)| at).skip(1).take(32).find(|&at| {
            matches!(self.symbols.get(&text[..at]), Some(Symbol::Field(_)))
                && self.split_last_subscript(&format!("_{}", &text[at..])).is_some()
        }) {
            return diagnostic
                .hint("a derivative has an underscore")
                .fix(name.span, format!("{}_{}", &text[..cut], &text[cut..]));
        }
        let hint = match text {
            "i" => "`i` is the imaginary unit only in a problem with a `complex field`".to_owned(),
            "inf" | "infinity" => {
                "a domain is finite: end it where the fields have settled, with a condition there".to_owned()
            }
            "e" => "write `exp(x)` for a power of e".to_owned(),
            "x" | "y" | "z" | "t" => format!("add it to the domain: `{text} in [0, 1]`"),
            _ if is_builtin(text) => format!("it is a function: write `{text}(...)`"),
            _ => format!("declare it: `param {text} = 1`, `field {text}` or `let {text} = ...`"),
        };
        let declared = self.symbols.keys().chain(formals.iter().map(|formal| &formal.text));
        diagnostic.suggest(text, declared.map(String::as_str).chain(["pi", "normal"]), hint)
    }
}
