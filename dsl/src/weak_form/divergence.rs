//! Splits each equation into a source and the divergence of a flux, and pairs it with the component that it determines.

use rustc_hash::{FxHashMap, FxHashSet};

use super::NoWeakForm;
use crate::expr::{Graph, Id, ONE, Uses, ZERO};
use crate::{MultiIndex, Op, Program, Side, StateVariable, Var};

/// The equation `source - div(flux) = 0`.
#[derive(Clone, Debug)]
pub(crate) struct DivergenceForm {
    pub source: Id,
    /// One entry per axis. All are zero for a constraint such as `div(U) = 0`.
    pub flux: Vec<Id>,
    /// The component whose test functions it is integrated against.
    pub component: usize,
}

impl DivergenceForm {
    pub fn is_primary(&self) -> bool {
        self.flux.iter().any(|&id| id != ZERO)
    }

    /// One for each of the equations' `residuals`.
    pub fn derive_all(program: &Program, graph: &mut Graph, residuals: &[Id]) -> Result<Vec<Self>, NoWeakForm> {
        program.check_weak_form_candidate()?;
        let mut is_primary = vec![false; program.components.len()];
        for &variable in &program.equations().variables {
            if let StateVariable::Jet { component, orders, .. } = variable {
                is_primary[component] |= orders.total() == 2;
            }
        }
        let components = match_components(graph, residuals, &is_primary, program.axes.len())?;
        let mut splitter = Splitter { antiderivatives: graph.find_antiderivatives(), graph, is_primary: &is_primary };
        let mut equations = Vec::new();
        for (&residual, component) in residuals.iter().zip(components) {
            let mut equation = Self { source: ZERO, flux: vec![ZERO; program.axes.len()], component };
            splitter.split(residual, &mut equation).ok_or(NoWeakForm::NotDivergenceForm)?;
            if equation.is_primary() != is_primary[component] {
                return Err(NoWeakForm::NotSecondOrder);
            }
            equations.push(equation);
        }
        Ok(equations)
    }
}

/// For each equation, a component that it differentiates twice along every axis, or else a multiplier.
fn match_components(
    graph: &mut Graph,
    residuals: &[Id],
    is_primary: &[bool],
    axis_count: usize,
) -> Result<Vec<usize>, NoWeakForm> {
    let mut candidates = Vec::new();
    for &residual in residuals {
        let variables = graph.collect_state_variables(&[residual]);
        let is_second_order = variables.iter().any(|&variable| super::derivative_order(variable) == 2);
        let reads = |component, orders| variables.contains(&StateVariable::Jet { component, orders, side: Side::Here });
        let is_candidate = |&component: &usize| match is_second_order {
            true => (0..axis_count).all(|axis| reads(component, MultiIndex::along(axis, 2))),
            false => !is_primary[component] && reads(component, MultiIndex::NONE),
        };
        let mut list: Vec<_> = (0..is_primary.len()).filter(is_candidate).collect();
        // A constraint such as `div(U) = 0` does not read its multiplier, and takes one that is left over.
        let is_constraint = list.is_empty() && !is_second_order;
        if is_constraint {
            list.extend((0..is_primary.len()).filter(|&component| !is_primary[component]));
        }
        candidates.push((is_constraint, list));
    }
    let mut order: Vec<_> = (0..residuals.len()).collect();
    order.sort_by_key(|&equation| (candidates[equation].0, candidates[equation].1.len()));
    let mut is_taken = vec![false; is_primary.len()];
    let mut components = vec![0; residuals.len()];
    for equation in order {
        let free = candidates[equation].1.iter().copied().filter(|&component| !is_taken[component]);
        let component = free.min_by_key(|component| component.abs_diff(equation)).ok_or(NoWeakForm::NotSecondOrder)?;
        is_taken[component] = true;
        components[equation] = component;
    }
    Ok(components)
}

struct Splitter<'a> {
    graph: &'a mut Graph,
    is_primary: &'a [bool],
    /// The fluxes that the user wrote: for each derivative that was taken, its operands and axes.
    antiderivatives: FxHashMap<Id, Vec<(Id, usize)>>,
}

impl Splitter<'_> {
    /// The nodes under `root` that hold a derivative which must be integrated by parts.
    fn find_excess_nodes(&mut self, root: Id) -> FxHashSet<Id> {
        let mut excess = FxHashSet::default();
        for id in self.graph.walk(&[root], |graph, id| graph.uses(id).intersects(Uses::FIELD)) {
            let node = self.graph.node(id);
            let is_excess = match node.op {
                Op::Var(Var::State(StateVariable::Jet { component, orders, .. })) => {
                    orders.total() > usize::from(self.is_primary[component])
                }
                _ => node.args().iter().any(|arg| excess.contains(arg)),
            };
            if is_excess {
                excess.insert(id);
            }
        }
        excess
    }

    fn is_first_order(&mut self, id: Id) -> bool {
        self.find_excess_nodes(id).is_empty()
    }

    /// Adds `residual` to `equation`. `None` unless it is a sum of coefficients times derivatives of fluxes.
    fn split(&mut self, residual: Id, equation: &mut DivergenceForm) -> Option<()> {
        let excess = self.find_excess_nodes(residual);
        let mut pending = vec![(ONE, residual)];
        while let Some((coefficient, id)) = pending.pop() {
            if self.graph.exceeds_work_limit() {
                return None;
            }
            if !excess.contains(&id) {
                let term = self.graph.mul(coefficient, id);
                equation.source = self.graph.add(equation.source, term);
                continue;
            }
            let node = self.graph.node(id);
            if let Op::Var(Var::State(StateVariable::Jet { component, orders, side })) = node.op {
                // A mixed derivative is shared evenly between its two axes.
                let axes: Vec<_> = (0..orders.0.len()).filter(|&axis| orders.0[axis] > 0).collect();
                let share = self.graph.scale(1.0 / axes.len() as f64, coefficient);
                for axis in axes {
                    let mut orders = orders;
                    orders.0[axis] -= 1;
                    let flux = self.graph.var(Var::State(StateVariable::Jet { component, orders, side }));
                    self.add_derivative(share, flux, axis, equation)?;
                }
                continue;
            }
            let candidates = self.antiderivatives.get(&id).cloned().unwrap_or_default();
            if let Some((flux, axis)) = candidates.into_iter().find(|&(flux, _)| self.is_first_order(flux)) {
                self.add_derivative(coefficient, flux, axis, equation)?;
                continue;
            }
            match (node.op, node.args()) {
                (Op::Neg, &[a]) => pending.push((self.graph.neg(coefficient), a)),
                (Op::Add, &[a, b]) => pending.extend([(coefficient, b), (coefficient, a)]),
                (Op::Sub, &[a, b]) => pending.extend([(self.graph.neg(coefficient), b), (coefficient, a)]),
                (Op::Mul, &[a, b]) if !excess.contains(&a) => pending.push((self.graph.mul(coefficient, a), b)),
                (Op::Mul, &[a, b]) if !excess.contains(&b) => pending.push((self.graph.mul(coefficient, b), a)),
                (Op::Div, &[a, b]) if !excess.contains(&b) => pending.push((self.graph.div(coefficient, b), a)),
                _ => return None,
            }
        }
        Some(())
    }

    /// Adds `c·∂F = ∂(c·F) - F·∂c` to `equation`.
    fn add_derivative(&mut self, coefficient: Id, flux: Id, axis: usize, equation: &mut DivergenceForm) -> Option<()> {
        let coefficient_derivative = self.graph.derivative(coefficient, axis);
        self.is_first_order(coefficient_derivative).then_some(())?;
        let remainder = self.graph.mul(coefficient_derivative, flux);
        equation.source = self.graph.sub(equation.source, remainder);
        let scaled = self.graph.mul(coefficient, flux);
        equation.flux[axis] = self.graph.sub(equation.flux[axis], scaled);
        Some(())
    }
}
