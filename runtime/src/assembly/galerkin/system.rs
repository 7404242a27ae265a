//! The residual and the element matrices of a space.

use std::ops::Range;

use faer::Mat;
use raphson_dsl::Side;
use rayon::prelude::*;

use super::GalerkinSpace;
use super::bilinear::{ChannelTable, Coupling, MatrixIntegrator, group_couplings};
use super::conditions::GapCorrection;
use super::integrands::{OPPOSITE_TRACE, PointTable, TRACE, TermValues, add_product};
use super::problem::CompiledTerms;
use super::space::TraceLink;
use super::surface::{SurfaceAssembler, SurfaceFlux, SurfaceIntegrands};
use crate::linalg::{ElementMatrix, add_scaled};

/// The discrete equations of a space.
#[derive(Clone, Copy)]
pub(crate) struct GalerkinSystem<'a> {
    pub space: &'a GalerkinSpace<'a>,
    /// Multiplies the diffusive fluxes. It is 1, except during continuation.
    pub diffusion_factor: f64,
}

/// One group at one state, with all that its elements need from their neighbours.
pub(super) struct GroupEvaluation<'a> {
    system: GalerkinSystem<'a>,
    group: usize,
    state: &'a [f64],
    fluxes: Vec<SurfaceFlux>,
    pub corrections: Vec<GapCorrection>,
}

/// One group's unknowns in one element and on its faces, in the order of the element's matrix.
pub(super) struct LocalIndices {
    private: Vec<Range<usize>>,
    shared: Vec<Range<usize>>,
}

/// One element's share of the residual.
pub(super) struct LocalResidual {
    indices: LocalIndices,
    values: Vec<f64>,
}

/// One group's integrands in one element.
pub(super) struct ElementIntegrands<'a> {
    pub volume: TermValues<'a>,
    surface: SurfaceIntegrands,
}

impl<'a> GalerkinSystem<'a> {
    /// The residual, without the point conditions.
    pub fn assemble_residual(self, state: &[f64]) -> Vec<f64> {
        let mut residual = vec![0.0; state.len()];
        for group in 0..self.space.problem.group_count() {
            let evaluation = self.evaluate_group(group, state);
            let integrate =
                |element| evaluation.integrate_residual(element, &evaluation.compute_integrands(element, false));
            let shares: Vec<_> =
                (0..self.space.elements.len()).into_par_iter().with_min_len(4).map(integrate).collect();
            shares.iter().for_each(|share| share.add_to(&mut residual));
        }
        residual
    }

    pub(super) fn evaluate_group(self, group: usize, state: &'a [f64]) -> GroupEvaluation<'a> {
        let space = self.space;
        let evaluate_flux = |element: usize| {
            let values = self.evaluate_terms(
                &space.problem.groups[group].surface,
                element,
                &space.elements[element].surface,
                state,
            );
            SurfaceFlux::new(space, group, element, &values)
        };
        let fluxes: Vec<_> = (0..space.elements.len()).into_par_iter().with_min_len(8).map(evaluate_flux).collect();
        let sites = space.condition_sites.par_iter().with_min_len(16);
        let corrections = sites.map(|site| GapCorrection::new(space, group, site, &fluxes, state)).collect();
        GroupEvaluation { system: self, group, state, fluxes, corrections }
    }

    fn evaluate_terms(
        self,
        terms: &'a CompiledTerms<'a>,
        element: usize,
        table: &PointTable,
        state: &[f64],
    ) -> TermValues<'a> {
        let read_variable = |component: usize, channel: usize, _: Side| {
            table.evaluate(channel, &state[self.space.component_range(component, element)], 0..table.len())
        };
        let mut values =
            TermValues::evaluate(self.space.problem, terms, &table.coordinates, &table.normals, read_variable);
        if self.diffusion_factor != 1.0 {
            values.scale_diffusion(self.diffusion_factor, read_variable);
        }
        values
    }
}

impl<'a> GroupEvaluation<'a> {
    pub fn compute_integrands(&self, element: usize, with_jacobian: bool) -> ElementIntegrands<'a> {
        let (space, group) = (self.system.space, self.group);
        let assembler =
            SurfaceAssembler { space, group, element, flux: &self.fluxes[element], corrections: &self.corrections };
        ElementIntegrands {
            volume: self.system.evaluate_terms(
                &space.problem.groups[group].volume,
                element,
                &space.elements[element].volume,
                self.state,
            ),
            surface: assembler.compute_integrands(self.state, with_jacobian),
        }
    }

    fn list_indices(&self, element: usize) -> LocalIndices {
        let space = self.system.space;
        let mut indices =
            LocalIndices { private: vec![space.layout.element_block(self.group, element)], shared: Vec::new() };
        for link in space.elements[element].segments.iter().filter_map(|segment| segment.trace) {
            // Across a periodic axis an element may be its own neighbour.
            let is_private = space.mesh.faces[link.face].elements == [Some(element); 2];
            let blocks = if is_private { &mut indices.private } else { &mut indices.shared };
            let block = space.layout.face_block(self.group, link.face);
            if !blocks.contains(&block) {
                blocks.push(block);
            }
        }
        indices
    }

    pub fn integrate_residual(&self, element: usize, integrands: &ElementIntegrands) -> LocalResidual {
        let space = self.system.space;
        let tables = &space.elements[element];
        let indices = self.list_indices(element);
        let mut values = vec![0.0; indices.len()];
        let locate_row = |row| indices.to_local(space.layout.element_range(self.group, row, element));
        for (term, integrand) in integrands.volume.terms() {
            tables.volume.add_moments(term.channel, integrand, &mut values[locate_row(term.row)]);
        }
        for ((row, test), integrand) in integrands.surface.residual.iter() {
            if test != TRACE {
                tables.surface.add_moments(test, integrand, &mut values[locate_row(row)]);
                continue;
            }
            let weighted: Vec<_> =
                integrand.iter().zip(&tables.surface.weights).map(|(value, weight)| value * weight).collect();
            for segment in &tables.segments {
                let Some(link) = segment.trace else { continue };
                let target = &mut values[indices.to_local(space.trace_range(self.group, row, link))];
                add_product(target, 1.0, space.faces[link.face].values.transpose(), &weighted[segment.points.clone()]);
            }
        }
        LocalResidual { indices, values }
    }

    /// The derivative of the element's residual in this group's unknowns.
    pub fn integrate_jacobian(&self, element: usize, integrands: &ElementIntegrands) -> ElementMatrix {
        let space = self.system.space;
        let tables = &space.elements[element];
        let indices = self.list_indices(element);
        let mut matrix = Mat::zeros(indices.len(), indices.len());
        let mut integrator = MatrixIntegrator::new(matrix.as_mut());
        let locate_row = |row| indices.to_local(space.layout.element_range(self.group, row, element));
        let tabulate_element = |table: &'a PointTable, points: Range<usize>, row: usize, channel: usize| {
            let range = locate_row(row);
            ChannelTable { values: table.basis.channels[channel].get(points, ..range.len()), offset: range.start }
        };

        let mut varying = Vec::new();
        for (entry, derivatives) in integrands.volume.jacobian() {
            let index = space.problem.components[entry.component];
            let coupling =
                Coupling { row: entry.term.row, column: index.row, test: entry.term.channel, trial: entry.channel };
            if index.group != self.group {
                continue;
            }
            if derivatives.iter().all(|&derivative| derivative == derivatives[0]) {
                integrator.add_constant(
                    &tables.volume,
                    coupling,
                    derivatives[0],
                    locate_row(coupling.row),
                    locate_row(coupling.column),
                );
            } else {
                varying.push((coupling, derivatives));
            }
        }
        let (on_traces, on_element): (Vec<_>, Vec<_>) =
            integrands.surface.jacobian.iter().partition(|(coupling, _)| coupling.test.max(coupling.trial) >= TRACE);
        for (table, couplings) in [(&tables.volume, varying), (&tables.surface, on_element)] {
            for product in group_couplings(couplings.into_iter()) {
                integrator.add_product(table, 0..table.len(), &product, |row, channel| {
                    tabulate_element(table, 0..table.len(), row, channel)
                });
            }
        }

        let on_traces = group_couplings(on_traces.into_iter());
        for segment in &tables.segments {
            let Some(link) = segment.trace else { continue };
            let tabulate = |row: usize, channel: usize| {
                if channel < TRACE {
                    return tabulate_element(&tables.surface, segment.points.clone(), row, channel);
                }
                let face = &space.faces[link.face];
                let trace = (link.trace + usize::from(channel == OPPOSITE_TRACE)) % face.trace_count;
                let range = space.trace_range(self.group, row, TraceLink { trace, ..link });
                ChannelTable { values: face.values.as_ref(), offset: indices.to_local(range).start }
            };
            for product in &on_traces {
                integrator.add_product(&tables.surface, segment.points.clone(), product, tabulate);
            }
        }
        ElementMatrix { private: indices.private, shared: indices.shared, matrix }
    }
}

impl LocalIndices {
    fn blocks(&self) -> impl Iterator<Item = &Range<usize>> {
        self.private.iter().chain(&self.shared)
    }

    fn len(&self) -> usize {
        self.blocks().map(Range::len).sum()
    }

    /// The position in the element's matrix of a part of one block.
    fn to_local(&self, range: Range<usize>) -> Range<usize> {
        let mut offset = 0;
        for block in self.blocks() {
            if block.contains(&range.start) {
                let start = offset + range.start - block.start;
                return start..start + range.len();
            }
            offset += block.len();
        }
        unreachable!("the range {range:?} belongs to the element or to one of its faces")
    }
}

impl LocalResidual {
    pub fn add_to(&self, residual: &mut [f64]) {
        let mut offset = 0;
        for block in self.indices.blocks() {
            add_scaled(&mut residual[block.clone()], 1.0, &self.values[offset..]);
            offset += block.len();
        }
    }
}
