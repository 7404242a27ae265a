//! Rewrites a constraint in the coordinates `ξ` of a fixed reference domain, given a map `x = X(ξ)` onto the task's.
//!
//! With `F = ∂X/∂ξ`, a derivative along `xᵢ` becomes `Σⱼ F⁻¹ⱼᵢ ∂/∂ξⱼ`, and a normal `n` the direction of `F⁻ᵀn`. The
//! coordinate `Xᵢ` is read as one more field, whose component follows the problem's own.

use crate::expr::{Graph, Id, ONE, ZERO};
use crate::{
    Constraint, Function, JacobianEntry, MAX_AXES, MultiIndex, Program, Side, StateVariable, Support, Tape, Var, Varies,
};

/// What is known about a map, which keeps the rewritten tape short.
#[derive(Clone, Copy, Debug, Default)]
pub struct MapStructure {
    /// Along any other axis, `Xᵢ = ξᵢ`.
    pub moving_axes: [bool; MAX_AXES],
    /// Whether each `Xᵢ` is locally an affine function of `ξᵢ` alone.
    pub is_separable: bool,
}

type Matrix = Vec<Vec<Id>>;

struct Pullback<'a> {
    graph: Graph,
    program: &'a Program,
    structure: MapStructure,
}

impl Constraint {
    /// The same residuals on the reference domain. `variables` and `jacobian` leave out the map, which is known.
    pub fn pull_back(&self, program: &Program, structure: MapStructure) -> Self {
        if !structure.moving_axes.contains(&true) {
            return self.clone();
        }
        let mut pullback = Pullback { graph: Graph::new(program.time), program, structure };
        let residuals = pullback.rewrite_residuals(self);
        let graph = &mut pullback.graph;
        let mut variables = graph.collect_state_variables(&residuals);
        variables.retain(|variable| {
            !matches!(variable, StateVariable::Jet { component, .. } if *component >= program.components.len())
        });
        let mut outputs = residuals.clone();
        let mut jacobian = Vec::new();
        for (residual, &root) in residuals.iter().enumerate() {
            for (variable, &state) in variables.iter().enumerate() {
                let entry = graph.differentiate_by_variable(&[root], Var::State(state))[0];
                if entry != ZERO {
                    jacobian.push(JacobianEntry { residual, variable, varies: Varies::BySolution });
                    outputs.push(entry);
                }
            }
        }
        Self { variables, jacobian, tape: Tape::lower(graph, &outputs), exact_variables: None, ..self.clone() }
    }

    /// A tape with no Jacobian, whose outputs are the residuals on the reference domain and then the ratio of the
    /// support's spatial measure to that in the reference domain.
    pub fn pull_back_with_measure(&self, program: &Program, structure: MapStructure) -> Tape {
        let mut pullback = Pullback { graph: Graph::new(program.time), program, structure };
        let mut outputs = pullback.rewrite_residuals(self);
        outputs.push(pullback.compute_measure_ratio(self));
        Tape::lower(&mut pullback.graph, &outputs)
    }
}

/// The side from which a constraint reads the coordinates.
fn get_primary_side(constraint: &Constraint) -> Side {
    if matches!(constraint.support, Support::Split(_) | Support::Join(_)) { Side::Upper } else { Side::Here }
}

impl Pullback<'_> {
    fn rewrite_residuals(&mut self, constraint: &Constraint) -> Vec<Id> {
        let primary_side = get_primary_side(constraint);
        let mut replacements = Vec::new();
        for &var in &constraint.tape.inputs {
            let replacement = match var {
                Var::Coordinate(axis) => self.get_coordinate(axis, primary_side),
                Var::Normal(axis) => {
                    let (normal, length) = self.compute_normal(primary_side);
                    self.graph.div(normal[axis], length)
                }
                Var::State(StateVariable::Jet { component, orders, side }) => self.rewrite_jet(component, orders, side),
                _ => continue,
            };
            replacements.push((var, replacement));
        }
        let bind = |var| replacements.iter().find(|(other, _)| *other == var).map(|&(_, id)| id).ok_or(var);
        let mut roots = constraint.tape.load(&mut self.graph, bind);
        roots.truncate(constraint.residuals.len());
        roots
    }

    fn get_jet(&mut self, component: usize, orders: MultiIndex, side: Side) -> Id {
        self.graph.var(Var::State(StateVariable::Jet { component, orders, side }))
    }

    fn get_coordinate(&mut self, axis: usize, side: Side) -> Id {
        if self.structure.moving_axes[axis] {
            self.get_jet(self.program.components.len() + axis, MultiIndex::NONE, side)
        } else {
            self.graph.var(Var::Coordinate(axis))
        }
    }

    /// `F`, by rows. Time never mixes with space.
    fn build_map_jacobian(&mut self, side: Side) -> Matrix {
        let axis_count = self.program.axes.len();
        let mut matrix = vec![vec![ZERO; axis_count]; axis_count];
        for (row, entries) in matrix.iter_mut().enumerate() {
            let coordinate = self.get_coordinate(row, side);
            for (column, entry) in entries.iter_mut().enumerate() {
                let is_spatial = self.program.time.is_none_or(|time| time != row && time != column);
                if row == column || is_spatial && !self.structure.is_separable {
                    *entry = self.graph.derivative(coordinate, column);
                }
            }
        }
        matrix
    }

    fn rewrite_jet(&mut self, component: usize, orders: MultiIndex, side: Side) -> Id {
        let jacobian = self.build_map_jacobian(side);
        let (inverse, _) = invert_matrix(&mut self.graph, jacobian);
        if self.structure.is_separable {
            let jet = self.get_jet(component, orders, side);
            return orders.steps().fold(jet, |product, axis| self.graph.mul(product, inverse[axis][axis]));
        }
        let mut result = self.get_jet(component, MultiIndex::NONE, side);
        for axis in orders.steps() {
            let derivatives: Vec<_> = (0..inverse.len()).map(|row| self.graph.derivative(result, row)).collect();
            result = sum_products(&mut self.graph, inverse.iter().map(|row| row[axis]).zip(derivatives));
        }
        result
    }

    /// `F⁻ᵀn`, and its length.
    fn compute_normal(&mut self, side: Side) -> (Vec<Id>, Id) {
        let jacobian = self.build_map_jacobian(side);
        let graph = &mut self.graph;
        let (inverse, _) = invert_matrix(graph, jacobian);
        let reference: Vec<_> = (0..inverse.len()).map(|axis| graph.var(Var::Normal(axis))).collect();
        let transform = |axis| sum_products(graph, inverse.iter().map(|row| row[axis]).zip(reference.iter().copied()));
        let normal: Vec<_> = (0..inverse.len()).map(transform).collect();
        let squared_length = sum_products(graph, normal.iter().map(|&entry| (entry, entry)));
        (normal, graph.call(Function::Sqrt, squared_length))
    }

    /// The root of the Gram determinant of the free spatial axes. On a boundary, Nanson's formula adds `|F⁻ᵀn|`.
    fn compute_measure_ratio(&mut self, constraint: &Constraint) -> Id {
        let side = get_primary_side(constraint);
        let jacobian = self.build_map_jacobian(side);
        let free_axes: Vec<_> = self.program.space_axes().filter(|&axis| constraint.pin(axis).is_none()).collect();
        let mut gram = Matrix::new();
        for &first in &free_axes {
            let entry =
                |&second: &usize| sum_products(&mut self.graph, jacobian.iter().map(|row| (row[first], row[second])));
            gram.push(free_axes.iter().map(entry).collect());
        }
        let (_, determinant) = invert_matrix(&mut self.graph, gram);
        let ratio = self.graph.call(Function::Sqrt, determinant);
        if !matches!(constraint.support, Support::Boundary | Support::BoxFaces | Support::Region(_)) {
            return ratio;
        }
        let (_, length) = self.compute_normal(side);
        self.graph.mul(ratio, length)
    }
}

fn sum_products(graph: &mut Graph, pairs: impl Iterator<Item = (Id, Id)>) -> Id {
    pairs.fold(ZERO, |sum, (first, second)| {
        let product = graph.mul(first, second);
        graph.add(sum, product)
    })
}

/// The inverse and the determinant, by Gauss-Jordan elimination in place. A map near the identity needs no pivoting.
fn invert_matrix(graph: &mut Graph, mut matrix: Matrix) -> (Matrix, Id) {
    let mut determinant = ONE;
    for index in 0..matrix.len() {
        let pivot = std::mem::replace(&mut matrix[index][index], ONE);
        determinant = graph.mul(determinant, pivot);
        let reciprocal = graph.div(ONE, pivot);
        let pivot_row: Vec<_> = matrix[index].iter().map(|&entry| graph.mul(entry, reciprocal)).collect();
        for row in &mut matrix {
            let factor = std::mem::replace(&mut row[index], ZERO);
            for (entry, &pivot_entry) in row.iter_mut().zip(&pivot_row) {
                let product = graph.mul(factor, pivot_entry);
                *entry = graph.sub(*entry, product);
            }
        }
        matrix[index] = pivot_row;
    }
    (matrix, determinant)
}
