//! Inputs: functions that change from task to task, with their defaults and samplers.

use std::collections::BTreeMap;

use super::Checker;
use super::declarations::distinct;
use super::evaluate::Frame;
use super::method::items;
use super::scope::Symbol;
use crate::diagnostic::Fallible;
use crate::expr::{Graph, Uses};
use crate::syntax::{self, Binding, Expr, InputSyntax, Name};
use crate::{Crossing, Diagnostic, Formula, Input, MAX_AXES, MultiIndex, Op, Program, Sampler, Span, Tape, Var};

/// Compiles `text` as a value for an input. It may use the input's arguments and the problem's params.
pub fn formula(program: &Program, input: usize, text: &str) -> Result<Formula, Diagnostic> {
    let expr = syntax::parse_expression(text)?;
    let (axes, params, inputs) = (program.axes.clone(), program.params.clone(), program.inputs.clone());
    let mut checker = Checker::new(Program { axes, params, inputs, time: program.time, ..Program::default() }, &[]);
    let params = program.params.iter().enumerate().map(|(index, param)| (param.name.clone(), Symbol::Param(index)));
    checker.symbols.extend(params);
    checker.attempt(expr.span, |checker| checker.formula(input, &expr)).ok_or_else(|| checker.diagnostics.remove(0))
}

impl Checker<'_> {
    pub(super) fn declare_input(&mut self, syntax: &InputSyntax) -> Fallible<()> {
        let InputSyntax { name, formals, table, .. } = syntax;
        self.program.inputs.push(Input {
            name: name.text.clone(),
            span: name.span,
            formals: formals.iter().map(|formal| (formal.text.clone(), self.axis_named(&formal.text))).collect(),
            required_derivatives: Vec::new(),
            default: None,
            sampler: None,
            table: table.clone(),
        });
        if !(1..=MAX_AXES).contains(&formals.len()) {
            return Err(Diagnostic::new(name.span, format!("an input has 1 to {MAX_AXES} arguments"))
                .hint("for a plain number, use `param`"));
        }
        if formals.len() > 1 && (table.is_some() || syntax.sampler.is_some()) {
            return Err(Diagnostic::new(name.span, "an input from a table or a sampler has one argument"));
        }
        distinct(formals)
    }

    pub(super) fn compile_inputs(&mut self, inputs: &[InputSyntax]) {
        self.collect_needs();
        for (index, syntax) in inputs.iter().enumerate() {
            self.attempt(syntax.name.span, |checker| {
                let default = syntax.default.as_ref().map(|expr| checker.formula(index, expr)).transpose()?;
                let sampler =
                    syntax.sampler.as_ref().map(|(name, keys)| checker.sampler(index, name, keys)).transpose()?;
                (checker.program.inputs[index].default, checker.program.inputs[index].sampler) = (default, sampler);
                Ok(())
            });
        }
    }

    /// Finds the derivatives of each input that any tape calls.
    fn collect_needs(&mut self) {
        let program = &mut self.program;
        let mut needs = vec![BTreeMap::from([(MultiIndex::NONE, true)]); program.inputs.len()];
        let tapes = (program
            .constraints
            .iter()
            .chain(program.reductions.iter().map(|reduction| &reduction.constraint))
            .flat_map(|c| [Some(&c.tape), c.filter.as_ref(), c.exact_variables.as_ref()]))
        .chain(program.components.iter().flat_map(|component| [component.exact.as_ref(), component.guess.as_ref()]))
        .chain(program.regions.iter().flat_map(|region| [Some(&region.level), Some(&region.gradient)]))
        .chain(program.outputs.iter().map(|output| Some(&output.tape)))
        .chain(program.crossings.iter().map(|crossing| Some(&crossing.switch)));
        for step in tapes.flatten().flat_map(|tape| &tape.steps) {
            if let Op::Input(call) = step.op {
                needs[call.input].entry(call.orders).or_insert(false);
            }
        }
        for id in self.graph.walk(&self.forms.concat(), |graph, id| graph.uses(id).contains(Uses::INPUT)) {
            if let Op::Input(call) = self.graph.node(id).op {
                needs[call.input].insert(call.orders, true);
            }
        }
        for (input, needs) in program.inputs.iter_mut().zip(needs) {
            input.required_derivatives = needs.into_iter().collect();
        }
    }

    fn formula(&mut self, index: usize, expr: &Expr) -> Fallible<Formula> {
        let Input { name, formals, required_derivatives: needs, .. } = self.program.inputs[index].clone();
        // An argument that is no coordinate stands in as one more param, until all are renumbered below.
        let params = self.program.params.len();
        let variables: Vec<_> = formals
            .iter()
            .zip(params..)
            .map(|(f, extra_param)| f.1.map_or(Var::Param(extra_param), Var::Coordinate))
            .collect();
        let names: Vec<_> = formals.iter().map(|formal| Name { text: formal.0.clone(), span: expr.span }).collect();
        let values: Vec<_> = variables.iter().map(|&var| self.graph.var(var).into()).collect();
        let previous_crossing_count = self.program.crossings.len();
        let body = self.evaluate(expr, Frame { formals: &names, values: &values })?.real(expr.span)?;
        let mut crossings = self.program.crossings.split_off(previous_crossing_count);
        let allowed =
            formals.iter().filter_map(|formal| formal.1).fold(Uses::PARAM, |all, axis| all | Uses::axis(axis));
        self.restrict(body, allowed, &format!("`{name}`, beyond its arguments,"), expr.span)?;
        let switches = self.switches(&[body], params);
        let renumber =
            |graph: &mut Graph, var| variables.iter().position(|&v| v == var).map(|k| graph.var(Var::Coordinate(k)));
        let body = self.graph.substitute(body, renumber);

        let mut derivatives = Vec::new();
        // Those that the problem takes come first, since a derivative reports its crossings only once.
        for is_explicit in [true, false] {
            for &(orders, _) in needs.iter().filter(|need| need.1 == is_explicit) {
                self.graph.crossings.clear();
                let derivative = self.graph.partial(body, orders);
                derivatives.push((orders, Tape::lower(&mut self.graph, &[derivative])));
                for (switch, argument) in std::mem::take(&mut self.graph.crossings).into_iter().filter(|_| is_explicit)
                {
                    let restore = |graph: &mut Graph, var| {
                        if let Var::Coordinate(k) = var { Some(graph.var(variables[k])) } else { None }
                    };
                    let switch = self.graph.substitute(switch, restore);
                    let switch = Tape::lower(&mut self.graph, &[switch]);
                    crossings.push(Crossing { span: expr.span, axis: formals[argument].1.unwrap_or_default(), switch });
                }
            }
        }
        if !crossings.is_empty() && formals.iter().any(|formal| formal.1.is_none()) {
            return Err(Diagnostic::new(expr.span, format!("the problem differentiates `{name}` across a jump"))
                .hint("smooth it, for example with `tanh`"));
        }
        Ok(Formula { derivatives, crossings, switches })
    }

    fn sampler(&mut self, input: usize, name: &Name, settings: &[Binding]) -> Fallible<Sampler> {
        let (keys, example) = match name.text.as_str() {
            "grf" => (["sigma", "tau", "gamma"], "grf(sigma = 625, tau = 5, gamma = 4)"),
            "fourier" => {
                (["terms", "amplitude", "modes"], "fourier(terms = 5, amplitude = [0.1, 0.5], modes = {1, 2, 3, 4})")
            }
            other => {
                let diagnostic = Diagnostic::new(name.span, format!("`{other}` is not a sampler"));
                return Err(diagnostic.suggest(
                    other,
                    ["grf", "fourier"].into_iter(),
                    "use `grf` or `fourier`".to_owned(),
                ));
            }
        };
        if self.program.inputs[input].formals[0].1.is_none() {
            return Err(Diagnostic::new(
                name.span,
                "a sampler needs an interval, so the input's argument must be a coordinate",
            ));
        }
        let usage_error = |span: Span| {
            Diagnostic::new(span, format!("`{}` takes {}", name.text, keys.join(", ")))
                .hint(format!("as in `{example}`"))
        };
        let find = |key| settings.iter().find(|setting| setting.name.text == key).map(|setting| &setting.value);
        let ([Some(first), Some(second), Some(third)], 3) = (keys.map(find), settings.len()) else {
            return Err(usage_error(name.span));
        };
        if name.text == "grf" {
            let [sigma, tau, gamma] = [first, second, third].map(|value| self.constant(value, "a setting"));
            let (sigma, tau, gamma) = (sigma?, tau?, gamma?);
            if gamma <= 0.5 {
                return Err(Diagnostic::new(third.span, "the series of `grf` converges only for `gamma` above 0.5"));
            }
            return Ok(Sampler::Grf { sigma, tau, gamma });
        }
        let mut list =
            |value| items(value).iter().map(|item| self.constant(item, "a setting")).collect::<Fallible<Vec<_>>>();
        let (amplitude, modes) = (list(second)?.try_into().map_err(|_| usage_error(second.span))?, list(third)?);
        Ok(Sampler::Fourier { terms: self.count(first, "terms", 1, 10_000)?, amplitude, modes })
    }
}
