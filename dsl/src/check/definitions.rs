//! Evaluates `let`s in the order of their dependencies, and finds cycles among `let`s and `fn`s.

use super::builtins::is_builtin;
use super::scope::{Resolution, Symbol};
use super::{Checker, already_reported};
use crate::Diagnostic;
use crate::expr::ZERO;
use crate::syntax::Definition;

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    Unvisited,
    InProgress,
    Done,
}

impl Checker<'_> {
    /// The walk keeps its own stack, since a chain of definitions may be as long as the file.
    pub(super) fn evaluate_definitions(&mut self) {
        let mut visits = vec![Visit::Unvisited; self.definitions.len()];
        let mut path: Vec<(usize, Vec<usize>)> = Vec::new();
        for root in 0..self.definitions.len() {
            let mut next = Some(root);
            loop {
                match next.map(|index| (index, visits[index])) {
                    Some((index, Visit::Unvisited)) => {
                        visits[index] = Visit::InProgress;
                        path.push((index, self.dependencies(&self.definitions[index])));
                    }
                    Some((index, Visit::InProgress)) => self.report_cycle(index, &path),
                    Some((_, Visit::Done)) => {}
                    None => {
                        let (index, _) = path.pop().expect("the path holds the definition just finished");
                        visits[index] = Visit::Done;
                        self.define(index);
                    }
                }
                let Some((_, pending)) = path.last_mut() else { break };
                next = pending.pop();
            }
        }
    }

    fn dependencies(&self, definition: &Definition) -> Vec<usize> {
        let mut found = Vec::new();
        definition.body.each_name(&mut |name| {
            let resolution = self.lookup(&name.text, definition.formals.as_deref().unwrap_or_default());
            if let Some((Resolution::Symbol(Symbol::Let(index) | Symbol::Fn(index)), _)) = resolution {
                found.push(index);
            }
        });
        found
    }

    fn report_cycle(&mut self, index: usize, path: &[(usize, Vec<usize>)]) {
        let name = &self.definitions[index].name;
        self.attempt(name.span, |checker| {
            let cycle = path.iter().map(|step| step.0).skip_while(|&step| step != index).take(8);
            let names: Vec<_> = cycle.chain([index]).map(|step| checker.definitions[step].name.text.as_str()).collect();
            checker.graph.add_work(path.len());
            Err::<(), _>(
                Diagnostic::new(
                    name.span,
                    format!("`{}` is defined in terms of itself: {}", name.text, names.join(" -> ")),
                )
                .hint("for an implicit relation, declare a `field` and give it an equation"),
            )
        });
    }

    fn define(&mut self, index: usize) {
        let Definition { name, formals, body } = &self.definitions[index];
        self.defined[index] = self.attempt(name.span, |checker| {
            let Some(formals) = formals else { return checker.value_of(body) };
            // A `fn` has no value until it is called, but its names can be checked now.
            super::declarations::distinct(formals)?;
            let mut result = Ok(ZERO.into());
            body.each_name(&mut |name| {
                if result.is_ok() && !is_builtin(&name.text) && checker.find_extremum_kind(name).is_none() {
                    match checker.resolve(name, formals) {
                        Ok((Resolution::Symbol(Symbol::Let(used) | Symbol::Fn(used)), _))
                            if checker.defined[used].is_none() =>
                        {
                            result = Err(already_reported());
                        }
                        Ok(_) => {}
                        Err(diagnostic) => result = Err(diagnostic),
                    }
                }
            });
            result
        });
    }
}
