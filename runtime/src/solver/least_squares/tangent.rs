//! The tangent problems of a least-squares solution, slab by slab. See [`gradient`](crate::solver::gradient) for the
//! method.

use std::sync::Arc;

use raphson_dsl::{Support, Varies};
use rayon::prelude::*;

use super::discretization::{Discretization, Level};
use super::linear_solver::PatchLinearSolver;
use super::options::LeastSquaresOptions;
use crate::assembly::{PatchSystem, RowScales};
use crate::linalg::add_scaled;
use crate::problem::Task;
use crate::solver::gradient::{Stencil, TangentSolver};
use crate::solver::levels::Approximation;
use crate::space::{DiscreteFunction, TimeSlab};

/// What selected the solve's degrees and weights.
pub(super) struct LeastSquaresTangents {
    pub tol: f64,
    pub options: LeastSquaresOptions,
}

/// One stencil's neighbours, as far as they have been solved.
struct Neighbourhood<'a> {
    stencil: &'a Stencil,
    /// One per neighbour if the geometry moves, and else none.
    discretizations: Vec<Discretization<'a>>,
    /// For each neighbour, its slabs in the order of solving.
    slabs: Vec<Vec<TimeSlab>>,
}

impl TangentSolver for LeastSquaresTangents {
    fn solve_tangents(
        &self,
        task: &Task,
        solution: [&Approximation; 2],
        stencils: &[Vec<Stencil>; 2],
    ) -> [Vec<Option<Vec<Approximation>>>; 2] {
        let discretization = Discretization::new(task, self.tol, self.options);
        [0, 1].map(|index| {
            let solve = |discretization: &Discretization| {
                let level = [&discretization.fine, &discretization.coarse][index];
                self.solve_level(discretization, level, &solution[index].function, &stencils[index])
            };
            discretization.as_ref().ok().and_then(solve).unwrap_or_else(|| vec![None; stencils[index].len()])
        })
    }
}

impl LeastSquaresTangents {
    /// `None` if the geometry moves relative to a curved jump in the data, which collocation points do not follow.
    fn start_neighbourhood<'a>(&self, stencil: &'a Stencil) -> Option<Neighbourhood<'a>> {
        if stencil.moves_geometry && stencil.has_curved_feature {
            return None;
        }
        let moving = stencil.neighbours.iter().filter(|_| stencil.moves_geometry);
        let discretizations = moving.map(|neighbour| Discretization::new(&neighbour.task, self.tol, self.options).ok());
        let slabs = vec![Vec::new(); stencil.neighbours.len()];
        Some(Neighbourhood { stencil, discretizations: discretizations.collect::<Option<_>>()?, slabs })
    }

    /// `None` if a Jacobian is singular.
    fn solve_level(
        &self,
        discretization: &Discretization,
        level: &Level,
        function: &DiscreteFunction,
        stencils: &[Stencil],
    ) -> Option<Vec<Option<Vec<Approximation>>>> {
        let program = discretization.domain.program;
        let mut entries = program.constraints.iter().flat_map(|constraint| &constraint.jacobian);
        let is_jacobian_constant = entries.all(|entry| entry.varies == Varies::Never);
        let mut neighbourhoods: Vec<_> = stencils.iter().map(|stencil| self.start_neighbourhood(stencil)).collect();
        let mut slabs: Vec<_> = function.slabs.iter().collect();
        if program.backwards {
            slabs.reverse();
        }
        let mut history = discretization.create_scale_history();
        history.restart(self.tol);
        let mut cached_factorization = None;
        for (index, slab) in slabs.iter().enumerate() {
            let previous = index.checked_sub(1).map(|previous| slabs[previous]);
            let system = discretization.assemble_system(level, &slab.mesh, previous, self.tol);
            let state = system.evaluate(slab.coefficients.clone());
            history.update_peaks(&system.compute_moments(&state));
            let mut solver = PatchLinearSolver::new(&slab.mesh, level, &history, self.options.linear_solver);
            if let Some(cached) = cached_factorization.take() {
                solver.reuse_factorization(&system, &state, cached);
            }
            (solver.is_factored() || solver.factor(&system, &state)).then_some(())?;
            neighbourhoods.par_iter_mut().for_each(|neighbourhood| {
                neighbourhood.take_if(|neighbourhood| neighbourhood.add_slab(&system, &solver, level, slab).is_none());
            });
            if is_jacobian_constant && index > 0 {
                cached_factorization = solver.take_factorization(&system);
            }
        }
        let to_approximation = |mut slabs: Vec<TimeSlab>| {
            if program.backwards {
                slabs.reverse();
            }
            DiscreteFunction { slabs, ..*function }.into()
        };
        let finish = |neighbourhood: Neighbourhood| neighbourhood.slabs.into_iter().map(to_approximation).collect();
        Some(neighbourhoods.into_iter().map(|neighbourhood| neighbourhood.map(finish)).collect())
    }
}

impl Neighbourhood<'_> {
    /// Solves for the tangent on `slab`, whose rows `system` and `solver` hold. `None` if a neighbour has other rows.
    fn add_slab(
        &mut self,
        system: &PatchSystem,
        solver: &PatchLinearSolver,
        level: &Level,
        slab: &TimeSlab,
    ) -> Option<()> {
        let mut right_hand_side = vec![0.0; system.row_count];
        let mut meshes = Vec::new();
        for (index, neighbour) in self.stencil.neighbours.iter().enumerate() {
            let previous = self.slabs[index].last();
            let residual = if let Some(discretization) = self.discretizations.get(index) {
                meshes.push(Arc::new(neighbour.morph.map_mesh(&slab.mesh)));
                let moved = discretization.assemble_system(level, &meshes[index], previous, discretization.tol);
                let row_scales = carry_row_scales(system, &moved, &solver.row_scales)?;
                moved.residual(&moved.evaluate(slab.coefficients.clone()), &row_scales)
            } else {
                meshes.push(slab.mesh.clone());
                let mut context = system.context;
                context.domain = neighbour.task.domain().ok()?;
                context.previous_slab = previous.map(|previous| (previous.layout, previous.coefficients.as_slice()));
                system.residual(&system.evaluate_in(&context, slab.coefficients.clone()), &solver.row_scales)
            };
            add_scaled(&mut right_hand_side, -neighbour.weight, &residual);
        }
        let tangent = solver.solve_rows(&right_hand_side)?;
        for ((neighbour, mesh), slabs) in self.stencil.neighbours.iter().zip(meshes).zip(&mut self.slabs) {
            let mut moved = TimeSlab { mesh, ..slab.clone() };
            add_scaled(&mut moved.coefficients, neighbour.offset, &tangent);
            slabs.push(moved);
        }
        Some(())
    }
}

/// The row scales of `system` for `moved`, in which only an integral's weights differ. `None` unless the rows correspond.
fn carry_row_scales(system: &PatchSystem, moved: &PatchSystem, row_scales: &RowScales) -> Option<RowScales> {
    (system.blocks.len() == moved.blocks.len()).then_some(())?;
    let mut row_scales = row_scales.clone();
    for ((old, new), scales) in system.blocks.iter().zip(&moved.blocks).zip(&mut row_scales) {
        let is_same = old.points.constraint == new.points.constraint
            && old.point_count() == new.point_count()
            && old.row_count == new.row_count;
        is_same.then_some(())?;
        if let Support::Integrand(_) = old.constraint.support {
            let weights = old.points.quadrature.weights.iter().zip(&new.points.quadrature.weights);
            scales.iter_mut().zip(weights).for_each(|(scale, (old, new))| *scale *= new / old);
        }
    }
    Some(row_scales)
}
