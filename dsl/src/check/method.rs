//! Reads `method { ... }`.

use super::Checker;
use super::scope::Symbol;
use crate::diagnostic::Fallible;
use crate::settings::{COUNTS, GRID_POINTS, OTHER_KEYS};
use crate::syntax::{self, Binding, Expr, ExprKind};
use crate::{Activation, Diagnostic, Features, FirstGuess, Labels, Linearisation, Optimisation, Precision, Program};

/// `program`, with the settings of `block` in place of its own. Any other statement there is ignored.
pub fn with_method(program: Program, block: &str) -> Result<Program, Vec<Diagnostic>> {
    let (source, mut checker) = (syntax::parse(block)?, Checker::new(program, &[]));
    let fields = checker.program.fields.iter().enumerate();
    checker.symbols.extend(fields.map(|(index, field)| (field.name.clone(), Symbol::Field(index))));
    checker.read_method(&source.settings);
    checker.fail_on_diagnostics()?;
    Ok(checker.program)
}

fn parse_word<T: Copy>(value: &Expr, key: &str, words: &[(&str, T)]) -> Fallible<Option<T>> {
    let is_chosen = |word: &str| matches!(&value.kind, ExprKind::Name(name) if name.text.eq_ignore_ascii_case(word));
    let all: Vec<_> = words.iter().map(|word| word.0).collect();
    let diagnostic = || Diagnostic::new(value.span, format!("`{key}` is one of {}", all.join(", ")));
    words.iter().find(|word| is_chosen(word.0)).map(|word| Some(word.1)).ok_or_else(diagnostic)
}

/// The items of `[a, b]`, or a lone value as a list of one.
pub(super) fn items(value: &Expr) -> &[Expr] {
    match &value.kind {
        ExprKind::Vector(items) => items,
        _ => std::slice::from_ref(value),
    }
}

impl Checker<'_> {
    pub(super) fn read_method(&mut self, settings: &[Binding]) {
        for (index, setting) in settings.iter().enumerate() {
            self.attempt(setting.name.span, |checker| {
                if settings[..index].iter().any(|previous| previous.name.text == setting.name.text) {
                    return Err(Diagnostic::new(setting.name.span, format!("`{}` is set twice", setting.name.text)));
                }
                checker.setting(setting)
            });
        }
    }

    fn setting(&mut self, Binding { name, value }: &Binding) -> Fallible<()> {
        let key = name.text.as_str();
        match key {
            "tol" => self.program.settings.tol = Some(self.fraction(value, key)?),
            "learning_rate" => self.program.settings.learning_rate = Some(self.fraction(value, key)?),
            "physics_weight" => {
                let weight = Some(self.constant(value, "a setting")?).filter(|weight| (0.0..=1e6).contains(weight));
                let diagnostic = || Diagnostic::new(value.span, "`physics_weight` lies between 0 and 1e6");
                self.program.settings.physics_weight = Some(weight.ok_or_else(diagnostic)?);
            }
            "activation" => self.program.settings.activation = parse_word(value, key, Activation::WORDS)?,
            "features" => self.program.settings.features = parse_word(value, key, Features::WORDS)?,
            "first_guess" => self.program.settings.first_guess = parse_word(value, key, FirstGuess::WORDS)?,
            "labels" => self.program.settings.labels = parse_word(value, key, Labels::WORDS)?,
            "rows" => self.program.settings.rows = parse_word(value, key, Linearisation::WORDS)?,
            "optimiser" => self.program.settings.optimiser = parse_word(value, key, Optimisation::WORDS)?,
            "precision" => self.program.settings.precision = parse_word(value, key, Precision::WORDS)?,
            "hyper_widths" if items(value).len() > 16 => {
                return Err(Diagnostic::new(value.span, "a hypernetwork has at most 16 layers"));
            }
            "hyper_widths" => {
                let widths = items(value).iter().map(|item| self.count(item, key, 1, 1024));
                self.program.settings.hyper_widths = Some(widths.collect::<Fallible<_>>()?);
            }
            "judge" => {
                self.program.fields.iter_mut().for_each(|field| field.judged = false);
                for item in items(value) {
                    let ExprKind::Name(name) = &item.kind else {
                        return Err(Diagnostic::new(item.span, "`judge` lists fields, as in `judge = [u, v]`"));
                    };
                    let field = self.field(name)?;
                    self.program.fields[field].judged = true;
                }
            }
            "grid" => {
                let counts = items(value).iter().map(|item| self.count(item, key, 2, GRID_POINTS as usize));
                let counts = counts.collect::<Fallible<Vec<_>>>()?;
                if counts.len() != self.program.axes.len()
                    || counts.iter().map(|&n| n as f64).product::<f64>() > GRID_POINTS
                {
                    let message = format!(
                        "`grid` takes one count per coordinate, as in `[21, 11]`, and at most {GRID_POINTS} points in all"
                    );
                    return Err(Diagnostic::new(value.span, message));
                }
                self.program.settings.grid = Some(counts);
            }
            _ => {
                let Some(&(_, min, max, select_field)) = COUNTS.iter().find(|count| count.0 == key) else {
                    let keys: Vec<_> = OTHER_KEYS.into_iter().chain(COUNTS.iter().map(|count| count.0)).collect();
                    let hint = format!("the settings are {}", keys.join(", "));
                    return Err(Diagnostic::new(name.span, format!("`{key}` is not a setting")).suggest(
                        key,
                        keys.into_iter(),
                        hint,
                    ));
                };
                *select_field(&mut self.program.settings) = Some(self.count(value, key, min, max)?);
            }
        }
        Ok(())
    }

    fn fraction(&mut self, value: &Expr, key: &str) -> Fallible<f64> {
        let number = Some(self.constant(value, "a setting")?).filter(|&number| number > 0.0 && number < 1.0);
        number.ok_or_else(|| Diagnostic::new(value.span, format!("`{key}` lies between 0 and 1")))
    }

    pub(super) fn count(&mut self, value: &Expr, key: &str, min: usize, max: usize) -> Fallible<usize> {
        let number = self.constant(value, "a setting")?;
        if number.fract() != 0.0 || number < min as f64 || number > max as f64 {
            return Err(Diagnostic::new(value.span, format!("`{key}` takes a whole number from {min} to {max}")));
        }
        Ok(number as usize)
    }
}
