//! The tangent problems of a Galerkin solution. See [`gradient`](crate::solver::gradient) for the method.

use std::sync::Arc;

use super::options::GalerkinOptions;
use crate::assembly::{GalerkinSpace, GalerkinSystem, Linearization, WeakProblem};
use crate::linalg::add_scaled;
use crate::mesh::{CellTree, ElementMesh, Morph, Subdivision};
use crate::problem::Task;
use crate::solver::gradient::{Stencil, TangentSolver};
use crate::solver::levels::Approximation;

/// The factors are inexact in a nonlinear problem, and with multipliers or several groups. A tangent is then refined
/// until its relative error is predicted to be below this, or for this many steps.
const TANGENT_TOLERANCE: f64 = 1e-9;
const MAX_TANGENT_STEP_COUNT: usize = 8;
/// The share by which cuts are shifted away from a curved boundary that touches them.
const CUT_SHIFT: f64 = 0.0137;

pub(super) struct GalerkinTangents {
    pub mesh: Arc<ElementMesh>,
}

pub(super) fn to_approximation(space: &GalerkinSpace, state: &[f64]) -> Approximation {
    Approximation { function: space.to_function(state), penalty_factors: space.list_penalty_factors() }
}

impl TangentSolver for GalerkinTangents {
    fn solve_tangents(
        &self,
        task: &Task,
        solution: [&Approximation; 2],
        stencils: &[Vec<Stencil>; 2],
    ) -> [Vec<Option<Vec<Approximation>>>; 2] {
        let mut results = stencils.each_ref().map(|stencils| vec![None; stencils.len()]);
        let (Ok(weak_form), Ok(domain)) = (task.derive_weak_form(), task.domain()) else { return results };
        let Some(problem) = WeakProblem::new(domain, &weak_form) else { return results };
        let mut mesh = self.mesh.clone();
        for is_shifted in [false, true] {
            let is_pending = |index: &usize| results.iter().any(|results| results[*index].is_none());
            let pending: Vec<_> = (0..stencils[0].len()).filter(is_pending).collect();
            let Some(&first) = pending.first() else { break };
            if is_shifted {
                // A boundary that touches a cut, as round numbers make it, enters another element as soon as it moves.
                let shift = stencils[0][first].neighbours[0].morph.to_shift_between_knots(CUT_SHIFT);
                let Some(shifted) = remesh(&problem, &self.mesh, &shift) else { break };
                mesh = Arc::new(shifted);
            }
            let neighbourhoods = stencils.each_ref().map(|stencils| {
                let prepare = |&index: &usize| Neighbourhood::new(&stencils[index], &weak_form, &mesh);
                pending.iter().map(prepare).collect::<Vec<_>>()
            });
            if neighbourhoods.iter().flatten().all(Option::is_none) {
                continue;
            }
            let fine_space = GalerkinSpace::new(&problem, &mesh);
            let degree_drop = GalerkinOptions::default().degree_drops[domain.program.axes.len() - 1];
            for (level, space) in [&fine_space, &fine_space.to_subspace(degree_drop)].into_iter().enumerate() {
                let moved = solve_level(space, solution[level], &neighbourhoods[level]);
                for (&index, moved) in pending.iter().zip(moved.into_iter().flatten()) {
                    results[level][index] = moved;
                }
            }
        }
        results
    }
}

/// The weak problems of a stencil's neighbours, and their meshes if the geometry moves.
struct Neighbourhood<'a> {
    stencil: &'a Stencil,
    problems: Vec<WeakProblem<'a>>,
    meshes: Vec<ElementMesh>,
}

impl<'a> Neighbourhood<'a> {
    /// `None` if a neighbour's geometry cuts other elements.
    fn new(stencil: &'a Stencil, weak_form: &'a raphson_dsl::WeakForm, mesh: &ElementMesh) -> Option<Self> {
        let mut neighbourhood = Self { stencil, problems: Vec::new(), meshes: Vec::new() };
        for neighbour in &stencil.neighbours {
            let problem = WeakProblem::new(neighbour.task.domain().ok()?, weak_form)?;
            if stencil.moves_geometry {
                let mut moved = remesh(&problem, mesh, &neighbour.morph)?;
                let expected = neighbour.morph.map_mesh(&mesh.mesh);
                let has_same_elements = moved.mesh.cells == expected.cells
                    && moved.elements.iter().zip(&mesh.elements).all(|(new, old)| new.is_cut == old.is_cut)
                    && moved.faces.len() == mesh.faces.len();
                has_same_elements.then_some(())?;
                moved.mesh = expected;
                neighbourhood.meshes.push(moved);
            }
            neighbourhood.problems.push(problem);
        }
        Some(neighbourhood)
    }
}

/// Fits the morphed cells of `mesh` to the geometry of `problem`.
fn remesh(problem: &WeakProblem, mesh: &ElementMesh, morph: &Morph) -> Option<ElementMesh> {
    fn subdivide(tree: &CellTree, mesh: &ElementMesh, default_degree: usize) -> Subdivision {
        match *tree {
            CellTree::Empty => Subdivision::Element { degree: default_degree },
            CellTree::Patch(element) => Subdivision::Element { degree: mesh.elements[element].degree },
            CellTree::Cut { axis, position, ref children, .. } => {
                let sides = children.each_ref().map(|child| subdivide(child, mesh, default_degree));
                Subdivision::Cut { axis, position, sides: Box::new(sides) }
            }
        }
    }
    let cut_degrees = mesh.elements.iter().filter(|element| element.is_cut).map(|element| element.degree);
    let default_degree = cut_degrees.max().unwrap_or(mesh.elements[0].degree);
    ElementMesh::new(&problem.geometry, &subdivide(&morph.map_mesh(&mesh.mesh).tree, mesh, default_degree))
}

/// Factors the Jacobian at `solution`, and moves the solution to each neighbour. `None` if it is singular.
fn solve_level<'a>(
    space: &'a GalerkinSpace<'a>,
    solution: &Approximation,
    neighbourhoods: &'a [Option<Neighbourhood<'a>>],
) -> Option<Vec<Option<Vec<Approximation>>>> {
    let mut state = space.project(&|points| solution.function.values(points));
    let (linearization, residual) = Linearization::new(GalerkinSystem { space, diffusion_factor: 1.0 }, &state);
    // A function has no traces, so one Newton step restores them.
    add_scaled(&mut state, -1.0, &linearization.solve(residual)?);
    let problem = space.problem;
    let is_exact =
        problem.is_linear() && problem.group_count() == 1 && problem.components.iter().all(|index| index.is_primary);
    if !is_exact {
        let step = linearization.solve(linearization.compute_residual(&state))?;
        add_scaled(&mut state, -1.0, &step);
    }

    // The tables of the neighbours whose geometry is this task's. Only their problem differs.
    let mut shared_space = Vec::new();
    let move_solution = |neighbourhood: &'a Option<Neighbourhood<'a>>| {
        let Neighbourhood { stencil, problems, meshes } = neighbourhood.as_ref()?;
        let moved_spaces = problems.iter().zip(meshes).map(|(problem, mesh)| space.move_to(problem, mesh));
        let mut moved_spaces = moved_spaces.collect::<Option<Vec<_>>>()?;
        if moved_spaces.is_empty() && shared_space.is_empty() {
            shared_space.push(space.move_to(space.problem, space.mesh)?);
        }
        let spaces = if moved_spaces.is_empty() { &mut shared_space } else { &mut moved_spaces };
        let space_count = spaces.len();
        let mut tangent = vec![0.0; state.len()];
        let move_state = |tangent: &[f64], offset: f64| {
            let mut moved = state.clone();
            add_scaled(&mut moved, offset, tangent);
            moved
        };
        let mut previous_change = f64::INFINITY;
        for _ in 0..if is_exact { 1 } else { MAX_TANGENT_STEP_COUNT } {
            let mut derivative = vec![0.0; state.len()];
            for (index, (neighbour, problem)) in stencil.neighbours.iter().zip(problems).enumerate() {
                let space = &mut spaces[index % space_count];
                space.problem = problem;
                let system = GalerkinSystem { space, diffusion_factor: 1.0 };
                let residual = linearization.compute_residual_of(system, &move_state(&tangent, neighbour.offset));
                add_scaled(&mut derivative, neighbour.weight, &residual);
            }
            let step = linearization.solve(derivative)?;
            add_scaled(&mut tangent, -1.0, &step);
            let change =
                space.compute_norms(&step).iter().sum::<f64>() / space.compute_norms(&tangent).iter().sum::<f64>();
            let contraction = if previous_change.is_finite() { change / previous_change } else { 1.0 };
            let is_stalled = previous_change.is_finite() && contraction > 0.5;
            if change * contraction <= TANGENT_TOLERANCE || is_stalled || change.is_nan() {
                break;
            }
            previous_change = change;
        }
        let neighbours = stencil.neighbours.iter().zip(spaces.iter().cycle());
        Some(
            neighbours
                .map(|(neighbour, space)| to_approximation(space, &move_state(&tangent, neighbour.offset)))
                .collect(),
        )
    };
    Some(neighbourhoods.iter().map(move_solution).collect())
}
