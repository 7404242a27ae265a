//! Prints residuals and their linearised rows as mathematics: the same expressions that get evaluated.

mod formula;
pub(crate) mod names;

use formula::Printer;

use crate::expr::{Gradient, Graph, Id, ONE};
use crate::weak_form::DivergenceForm;
use crate::{Compiled, Constraint, Linearisation, Program, StateVariable, Support};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notation {
    Text,
    Latex,
}

impl Compiled {
    /// Each equation and condition of `source`, with its residuals `R` and the rows that a step `δ` solves.
    pub fn explain(&self, source: &str, notation: Notation, linearisation: Linearisation) -> String {
        let mut page =
            Page { program: &self.program, graph: self.graph.clone(), notation, text: String::new(), count: 0 };
        page.graph.reset_work_counter();
        page.remark(&format!(
            "{linearisation:?} rows. Coefficients and residuals R are taken at the last iterate; δ marks the step."
        ));
        let mut shared = 0;
        for (constraint, forms) in self.program.constraints.iter().zip(&self.forms) {
            let Some(title) = title(&self.program, constraint, source) else { continue };
            page.text.push('\n');
            page.remark(&title);
            let integral = if let Support::Integrand(index) = constraint.support { Some(index) } else { None };
            let forms = integral.map_or(forms.as_slice(), |index| &self.integrands[index..=index]);
            let row = |&form| match linearisation {
                Linearisation::Newton => page.graph.gradient(form),
                Linearisation::Picard => page.graph.picard_row(form),
            };
            let rows: Vec<_> = forms.iter().map(row).collect();
            page.constraint(forms, &rows, integral, &mut shared);
        }
        let equations = DivergenceForm::derive_all(&self.program, &mut page.graph, &self.forms[0]);
        if let (Ok(equations), Linearisation::Newton) = (equations, linearisation) {
            page.add_weak_form(&equations, &mut shared);
        }
        page.text
    }
}

/// The statement as written, or what the solver's own rows are for. `None` for those not worth showing.
fn title(program: &Program, constraint: &Constraint, source: &str) -> Option<String> {
    Some(match constraint.support {
        _ if constraint.is_equations() => "Equations".to_owned(),
        Support::Join(axis) if program.axes[axis].periodic => {
            format!("periodic {} (+ is the low face, - the high one)", program.axes[axis].name)
        }
        Support::Join(_) => return None,
        Support::Integrand(_) => "An integral".to_owned(),
        _ => source[constraint.residuals[0].range()].split_whitespace().collect::<Vec<_>>().join(" "),
    })
}

struct Page<'a> {
    program: &'a Program,
    graph: Graph,
    notation: Notation,
    text: String,
    /// Residuals printed so far.
    count: usize,
}

impl Page<'_> {
    fn remark(&mut self, remark: &str) {
        let lead = if self.notation == Notation::Latex { "% " } else { "" };
        // LaTeX reads `^^` sequences as characters even in a comment.
        self.text += &format!("{lead}{}\n", remark.replace("^^", "^ ^"));
    }

    fn constraint(&mut self, forms: &[Id], rows: &[Gradient], integral: Option<usize>, shared: &mut usize) {
        let slopes = rows.iter().flat_map(|row| row.iter().map(|entry| entry.1));
        let roots: Vec<_> = forms.iter().copied().chain(slopes).collect();
        let printer = Printer::new(self.program, &mut self.graph, self.notation, &roots, shared);
        let mut lines = printer.definitions.clone();
        for (&form, row) in forms.iter().zip(rows) {
            if let Some(slot) = integral.map(StateVariable::Integral) {
                lines.push((printer.format_variable(slot), printer.format_integral(&printer.format_expression(form))));
                lines.push((printer.format_row(&[(slot, ONE)]), printer.format_integral(&printer.format_row(row))));
                continue;
            }
            self.count += 1;
            let name = if self.notation == Notation::Latex {
                format!("R_{{{}}}", self.count)
            } else {
                format!("R{}", self.count)
            };
            lines.push((name.clone(), printer.format_expression(form)));
            lines.push((printer.format_row(row), format!("-{name}")));
        }
        self.add_lines(&lines);
    }

    /// Each equation's source and flux, with their Jacobians.
    fn add_weak_form(&mut self, equations: &[DivergenceForm], shared: &mut usize) {
        self.text.push('\n');
        self.remark(
            "Weak form. Each equation is R = S - div(F), so ∫ S v + F·∇v - ∮ (F·n) v = 0 for every test function v.",
        );
        let is_latex = self.notation == Notation::Latex;
        let mut terms = Vec::new();
        for (number, equation) in (1..).zip(equations) {
            let name_flux = |axis: &crate::Axis| match is_latex {
                true => format!("F_{{{number},{}}}", names::letters(&axis.name)),
                false => format!("F{number}.{}", axis.name),
            };
            terms.push((if is_latex { format!("S_{{{number}}}") } else { format!("S{number}") }, equation.source));
            let fluxes = self.program.axes.iter().map(name_flux).zip(equation.flux.iter().copied());
            terms.extend(fluxes.filter(|_| equation.is_primary()));
        }
        let rows: Vec<_> = terms.iter().map(|&(_, id)| self.graph.gradient(id)).collect();
        let entries = rows.iter().flat_map(|row| row.iter().map(|&(_, entry)| entry));
        let roots: Vec<_> = terms.iter().map(|&(_, id)| id).chain(entries).collect();
        let printer = Printer::new(self.program, &mut self.graph, self.notation, &roots, shared);
        let mut lines = printer.definitions.clone();
        for ((name, id), row) in terms.into_iter().zip(rows) {
            let variation = format!("{}{name}", if is_latex { "\\delta " } else { "δ" });
            lines.push((name, printer.format_expression(id)));
            lines.extend((!row.is_empty()).then(|| (variation, printer.format_row(&row))));
        }
        self.add_lines(&lines);
    }

    fn add_lines(&mut self, lines: &[(String, String)]) {
        match self.notation {
            Notation::Text => self.text.extend(lines.iter().map(|(left, right)| format!("    {left} = {right}\n"))),
            Notation::Latex => {
                let lines: Vec<_> = lines.iter().map(|(left, right)| format!("  & {left} = {right}")).collect();
                self.text += &format!("\\begin{{align*}}\n{}\n\\end{{align*}}\n", lines.join(" \\\\\n"));
            }
        }
    }
}
